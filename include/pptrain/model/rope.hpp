#pragma once

#include <span>
#include <vector>

#include "pptrain/architecture/model_spec.hpp"

namespace pptrain {

/// Rotation::table has a row for each position, and under LongRoPE a second such part for long sequences.
int64_t rope_table_rows(const RopeSpec& rope, int64_t positions);
std::vector<float> rope_table(const RopeSpec& rope, int64_t positions);
/// The content of Rope::table_rows, for a table of `table_positions`.
std::vector<int32_t> rope_rows(const RopeSpec& rope, int64_t table_positions, std::span<const int32_t> positions);

}  // namespace pptrain
