#pragma once

#include <string>
#include <string_view>

namespace pptrain {

/// An answer's text, parted at the end of its reasoning block.
struct ReasonedText {
  std::string_view reasoning;  ///< empty if it has no block
  std::string_view answer;
};

ReasonedText part_reasoning(std::string_view text);
/// In the block that most reasoning models write.
std::string with_reasoning(std::string_view reasoning, std::string_view answer);

}  // namespace pptrain
