#pragma once

#include "command.hpp"

namespace pptrain {

inline constexpr Flag batch_flag{"batch", "the most answers at once; by default 64 for each rank, or as many as fit",
                                 "N"};

inline std::optional<int64_t> count_given(const Arguments& arguments, const std::string& flag, int64_t most) {
  return arguments.flags.contains(flag) ? std::optional(arguments.number<int64_t>(flag, 0, 1, most)) : std::nullopt;
}
inline std::optional<int64_t> most_sequences_given(const Arguments& arguments) {
  return count_given(arguments, "batch", 4096);
}
inline std::optional<int64_t> most_tokens_given(const Arguments& arguments) {
  return count_given(arguments, "max-tokens", 1 << 20);
}

}  // namespace pptrain
