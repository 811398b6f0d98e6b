#include "sample.hpp"

#include <fmt/ranges.h>

#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

constexpr size_t shown_at_each_end = 100;  // of a long stretch, in tokens

using Spelling = std::function<std::string(size_t begin, size_t end)>;

std::string with_brackets(const ExampleView& example, const Spelling& spell, bool in_colour) {
  const auto is_target = [&](size_t at) { return at > 0 && example.labels[at] >= 0; };
  std::string text;
  for (size_t begin = 0, end = 0; begin < example.tokens.size(); begin = end) {
    while (end < example.tokens.size() && is_target(end) == is_target(begin)) ++end;
    const std::string stretch =
        end - begin <= 3 * shown_at_each_end
            ? spell(begin, end)
            : fmt::format("{} … {} tokens … {}", spell(begin, begin + shown_at_each_end),
                          end - begin - 2 * shown_at_each_end, spell(end - shown_at_each_end, end));
    const std::string safe = printable(stretch, "\n\t");
    text += !is_target(begin) ? safe : in_colour ? "\033[32m⟦" + safe + "⟧\033[0m" : "⟦" + safe + "⟧";
  }
  return text;
}

}  // namespace

std::string highlighted(const ExampleView& example, const LazyTokenizer& tokenizer, const SampleStyle& style) {
  const auto as_text = [&](size_t begin, size_t end) {
    const size_t known = begin > 0 ? 1 : 0;
    return tokenizer.get()->decode_after(example.tokens.first(end).subspan(begin - known), known);
  };
  const auto as_ids = [&](size_t begin, size_t end) {
    return fmt::format(" {} ", fmt::join(example.tokens.subspan(begin, end - begin), " "));
  };
  try {
    if (style.as_text) return with_brackets(example, as_text, style.in_colour);
  } catch (const Refusal&) {  // records of ids are good even if the tokenizer is of a kind that we cannot read
  }
  return with_brackets(example, as_ids, style.in_colour);
}

}  // namespace pptrain
