#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/config/adapter_choice.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {

/// Runs the job from its newest checkpoint to the saved adapter, or until a stop is requested. All ranks call it.
void train(World& world, const Config& config);
/// Prints a stored adapter's evaluation loss on rank 0. All ranks call it.
void evaluate_adapter(World& world, const Config& given, const AdapterChoice& adapter);

}  // namespace pptrain
