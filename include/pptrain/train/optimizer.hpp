#pragma once

#include "pptrain/config/config.hpp"
#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

RateCurve new_curve(const OptimizerSettings& settings, int64_t steps);
/// The curve of a run that has done `done` steps, and now shall have `steps`.
RateCurve lengthened(const OptimizerSettings& settings, const RateCurve& curve, int64_t done, int64_t steps);

/// `step` counts from 1 in both.
double learning_rate_at(const OptimizerSettings& settings, const RateCurve& curve, int64_t step);
/// After a step whose gradient overflowed. False once no smaller scale can help.
bool lower(LossScale& scale);
/// After any other step.
void note_steady(LossScale& scale);

/// `unit` turns what the stages hold into the gradient, whose norm is given.
AdamWStep adamw_step(const OptimizerSettings& settings, int64_t step, double learning_rate, double gradient_norm,
                     double unit = 1);

}  // namespace pptrain
