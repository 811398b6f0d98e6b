#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {

/// Runs the job from its newest checkpoint to the saved adapter, or until a stop is requested. All ranks call it.
void train(World& world, const Config& config);

}  // namespace pptrain
