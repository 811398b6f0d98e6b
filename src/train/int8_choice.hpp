#pragma once

#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

/// Measures each product's error, and gives 1 for each that may run in 8 bits. All ranks call it.
std::vector<uint8_t> choose_int8_matmuls(const World& world, LoadedModel& model, const Examples& first_batch,
                                         int64_t longest_example);
/// Of the frozen weights, with each direction counting half.
double int8_share_of(const ModelSetup& model, std::span<const uint8_t> choice);

}  // namespace pptrain
