#pragma once

#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

/// The examples that the errors are measured on: the start of the first batch, as far as any layout's micro-batch holds
/// it.
Examples calibration_examples(const Examples& first_batch, int64_t longest_example);
/// From each rank's errors, to 1 for each product that may run in 8 bits. All ranks call it.
std::vector<uint8_t> choose_products(const World& world, std::vector<double> errors, const ModelSetup& model);
/// Of the frozen weights, with each direction counting half.
double share_in_8_bits(const ModelSetup& model, std::span<const uint8_t> choice);

}  // namespace pptrain
