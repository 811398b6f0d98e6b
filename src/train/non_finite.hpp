#pragma once

#include "batches.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

/// For a batch whose loss or gradient is not finite: the examples that cause it, and the remedy. All ranks call it, and
/// rank 0 gets the text.
std::string explain_non_finite(const World& world, LoadedModel& model, const Batches& batches, const Examples& batch);

}  // namespace pptrain
