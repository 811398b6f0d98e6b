#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {

/// Runs the whole job, from the first check to the saved adapter. All ranks call it.
void train(World& world, const Config& config);

}  // namespace pptrain
