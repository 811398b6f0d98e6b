#include "regex.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <map>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

/// Hugging Face's tokenizers use Oniguruma. Its \s does not take U+180E, and its words include combining marks.
std::string with_oniguruma_classes(std::string_view pattern) {
  static const std::map<std::string_view, std::string> meanings{
      {R"(\s)", R"(\p{White_Space})"},
      {R"(\S)", R"(\P{White_Space})"},
      {R"(\b)", fmt::format("(?:(?<={0})(?!{0})|(?<!{0})(?={0}))", R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}²³¹¼½¾])")}};
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view item = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    i += item.size() - 1;
    result += meanings.contains(item) ? meanings.at(item) : item;
  }
  return result;
}

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string rewritten = with_oniguruma_classes(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(rewritten.data()), rewritten.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) refuse("PCRE2 (10.40 or later is needed) cannot use the pattern {}: {}", pattern, error_text(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (std::ispunct(static_cast<unsigned char>(letter)) != 0) pattern += '\\';
    pattern += letter;
  }
  return Regex(pattern);
}

std::optional<ByteRange> Regex::find(std::string_view text, size_t from) const {
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                 PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) refuse("the tokenizer's pattern gives up on this text: {}. Shorten it", error_text(result));
  const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
  return ByteRange{range[0], range[1]};
}

}  // namespace pptrain
