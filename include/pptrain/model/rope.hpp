#pragma once

#include <vector>

#include "pptrain/formats/model_spec.hpp"

namespace pptrain {

/// The content of Rotation::table.
std::vector<float> rope_table(const RopeSpec& rope, int head_size, int64_t positions);

}  // namespace pptrain
