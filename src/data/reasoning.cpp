#include "reasoning.hpp"

#include <fmt/format.h>

#include "fields.hpp"

namespace pptrain {

ReasonedText part_reasoning(std::string_view text) {
  constexpr auto blocks =
      std::to_array<std::pair<std::string_view, std::string_view>>({{"<think>", "</think>"},
                                                                    {"<|channel>thought", "<channel|>"},
                                                                    {"[THINK]", "[/THINK]"},
                                                                    {"<seed:think>", "</seed:think>"}});
  for (const auto& [opener, closer] : blocks) {
    const size_t end = text.find(closer);
    if (end == std::string_view::npos) continue;
    const size_t opened = text.rfind(opener, end);
    const size_t begin = opened == std::string_view::npos ? 0 : opened + opener.size();  // a prompt may have opened it
    return {trimmed(text.substr(begin, end - begin)), trimmed(text.substr(end + closer.size()))};
  }
  return {{}, text};
}

std::string with_reasoning(std::string_view reasoning, std::string_view answer) {
  return fmt::format("<think>\n{}\n</think>\n\n{}", trimmed(reasoning), answer);
}

}  // namespace pptrain
