#include "pptrain/model/rope.hpp"

#include <cmath>

namespace pptrain {

int64_t rope_table_rows(const RopeSpec& rope, int64_t positions) {
  return positions > rope.short_length ? 2 * positions : positions;
}

std::vector<float> rope_table(const RopeSpec& rope, int64_t positions) {
  const int64_t pairs = std::ssize(rope.frequencies);
  const auto amplitude = static_cast<float>(rope.amplitude);
  std::vector<float> table(rope_table_rows(rope, positions) * 2 * pairs);
  for (int64_t row = 0; row < rope_table_rows(rope, positions); ++row) {
    const std::vector<double>& frequencies = row < positions ? rope.frequencies : rope.long_frequencies;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      // In fp32, as the model was trained.
      const float angle = static_cast<float>(row % positions) * static_cast<float>(frequencies[pair]);
      table[2 * row * pairs + pair] = amplitude * std::cos(angle);
      table[(2 * row + 1) * pairs + pair] = amplitude * std::sin(angle);
    }
  }
  return table;
}

std::vector<int32_t> rope_rows(const RopeSpec& rope, int64_t table_positions, std::span<const int32_t> positions) {
  std::vector rows(positions.begin(), positions.end());
  for (int64_t last = std::ssize(rows) - 1; last >= 0; last -= positions[last] + 1) {
    if (positions[last] < rope.short_length) continue;
    for (int64_t token = last - positions[last]; token <= last; ++token)
      rows[token] += static_cast<int32_t>(table_positions);
  }
  return rows;
}

}  // namespace pptrain
