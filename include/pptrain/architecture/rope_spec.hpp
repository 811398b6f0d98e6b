#pragma once

#include <cstdint>
#include <vector>

namespace pptrain {

struct RopeSpec {
  /// Radians a position, for each pair of a head's columns that RoPE rotates. A pair at 0 stays as it is.
  std::vector<double> frequencies;
  double amplitude = 1;
  bool interleaved = false;  ///< neighbouring columns form the pairs, instead of a head's two halves
  /// LongRoPE: these replace the frequencies in a sequence of more than `short_length` tokens.
  std::vector<double> long_frequencies{};
  int64_t short_length = INT64_MAX;

  bool is_long(int64_t sequence_length) const { return sequence_length > short_length; }
  bool operator==(const RopeSpec&) const = default;
};

RopeSpec plain_rope(double theta, int rotated_columns);

}  // namespace pptrain
