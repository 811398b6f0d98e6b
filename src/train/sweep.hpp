#pragma once

#include "run.hpp"

namespace pptrain {

/// Trains runs that have started on one model side by side, to their end or until a stop. All ranks call it.
void train_sweep(World& world, const Config& config, LoadedModel& model, std::deque<Run>& runs);

}  // namespace pptrain
