#pragma once

#include "pptrain/config/config.hpp"
#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

RateCurve new_curve(const OptimizerSettings& settings, int64_t steps);
/// The curve of a run that has done `done` steps, and is now lengthened to `steps`.
RateCurve lengthened(const OptimizerSettings& settings, const RateCurve& curve, int64_t done, int64_t steps);

/// `step` counts from 1, here and in adamw_step.
double learning_rate_at(const OptimizerSettings& settings, const RateCurve& curve, int64_t step);
/// Returns false once no smaller scale can help.
bool lower_after_overflow(LossScale& scale);
/// Doubles the scale after enough such steps in a row.
void note_step_without_overflow(LossScale& scale);

/// `unscale` turns the stages' loss-scaled gradient into the true one. `gradient_norm` is already unscaled.
AdamWStep adamw_step(const OptimizerSettings& settings, int64_t step, double learning_rate, double gradient_norm,
                     double unscale = 1);

}  // namespace pptrain
