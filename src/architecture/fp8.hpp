#pragma once

// Weights in FP8 (e4m3), each multiplied by the scale of its block.

#include <array>

#include "pptrain/architecture/model_shards.hpp"

namespace pptrain {

inline std::string fp8_scales_of(const std::string& weight) { return weight + "_scale_inv"; }

/// In f32, with the matrices of fused experts below each other. `block` is as in ModelSpec.
StoredMatrix dequantized_fp8(ModelShards& shards, const std::string& name, std::array<int64_t, 2> block);

}  // namespace pptrain
