#pragma once

#include <cstdint>
#include <vector>

namespace pptrain {

/// The positions in sequences of these lengths, and in one more that fills up to `tokens`.
inline std::vector<int32_t> packed_positions(const std::vector<int32_t>& lengths, int64_t tokens) {
  std::vector<int32_t> positions;
  for (const int32_t length : lengths) {
    for (int32_t position = 0; position < length; ++position) positions.push_back(position);
  }
  for (int32_t position = 0; std::ssize(positions) < tokens; ++position) positions.push_back(position);
  return positions;
}

}  // namespace pptrain
