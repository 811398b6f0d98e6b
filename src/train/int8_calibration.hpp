#pragma once

#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

/// Measures each matmul's error in int8, and chooses those whose error is small. All ranks call it.
Int8Choice choose_int8_matmuls(const World& world, LoadedModel& model, const Examples& first_batch,
                               int64_t longest_example);
/// Of the frozen weights, with each direction counting half.
double int8_share_of(const TensorTable& tensors, const Int8Choice& choice);

}  // namespace pptrain
