#pragma once

#include "pptrain/config/config.hpp"

namespace pptrain {

/// `step` counts from 1 in both.
double learning_rate_at(const OptimizerSettings& settings, int64_t step, int64_t steps);
AdamWStep adamw_step(const OptimizerSettings& settings, int64_t step, double learning_rate, double gradient_norm);

}  // namespace pptrain
