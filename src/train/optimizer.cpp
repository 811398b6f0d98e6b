#include "pptrain/train/optimizer.hpp"

#include <algorithm>
#include <numbers>

namespace pptrain {

namespace {

/// From 1 at the start to 0 at the end.
double cosine_decay(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

constexpr int64_t longest_warmup = 100;

/// Of the rate that the warm-up of `curve` reaches.
double scheduled_share(RateSchedule schedule, const RateCurve& curve, int64_t step) {
  const int64_t warmup = curve.warmup_steps;
  if (step <= warmup) return static_cast<double>(step) / static_cast<double>(warmup);
  if (schedule == RateSchedule::constant) return 1;
  // It would reach 0 one step after the last, so that every step learns.
  const double progress = static_cast<double>(step - 1 - warmup) / static_cast<double>(curve.steps - warmup);
  return schedule == RateSchedule::cosine ? cosine_decay(progress) : 1 - progress;
}

/// The steps after a lengthening decay on their own. A rate that had fallen below half of the peak first climbs back to
/// that, since they would learn little otherwise.
double restarted_share(RateSchedule schedule, const RateCurve& curve, int64_t step) {
  const double height = std::max(curve.restart_share, 0.5);
  RateCurve rest{curve.steps - curve.lengthened_at};
  if (height > curve.restart_share) rest.warmup_steps = std::min(divide_up(rest.steps, 3), longest_warmup);
  const int64_t within = step - curve.lengthened_at;
  return std::lerp(within <= rest.warmup_steps ? curve.restart_share : 0, height,
                   scheduled_share(schedule, rest, within));
}

double share_of_peak(RateSchedule schedule, const RateCurve& curve, int64_t step) {
  if (curve.restart_share > 0) return restarted_share(schedule, curve, step);
  // The first versions blended from the rate that a lengthened run had into the longer schedule.
  const double blend_progress =
      2 * static_cast<double>(step - curve.lengthened_at) / static_cast<double>(curve.steps + 2 - curve.lengthened_at);
  return scheduled_share(schedule, curve, step) *
         std::lerp(1.0, curve.share_there, cosine_decay(std::min(1.0, blend_progress)));
}

}  // namespace

RateCurve new_curve(const OptimizerSettings& settings, int64_t steps) {
  if (settings.warmup_ratio)
    return {steps, std::llround(std::ceil(*settings.warmup_ratio * static_cast<double>(steps)))};
  return {steps, settings.warmup_steps.value_or(std::min(divide_up(steps, 20), longest_warmup))};
}

RateCurve lengthened(const OptimizerSettings& settings, const RateCurve& curve, int64_t done, int64_t steps) {
  if (steps == curve.steps) return curve;
  if (done <= curve.warmup_steps) return {steps, curve.warmup_steps};
  return {steps, curve.warmup_steps, done, 1, share_of_peak(settings.schedule, curve, done)};
}

double learning_rate_at(const OptimizerSettings& settings, const RateCurve& curve, int64_t step) {
  return settings.learning_rate.value() * share_of_peak(settings.schedule, curve, step);
}

bool lower_after_overflow(LossScale& scale) {
  scale = {scale.factor / 4, 0};
  return scale.factor >= 0x1p-12;
}

void note_step_without_overflow(LossScale& scale) {
  constexpr int64_t steps_before_growth = 200;
  constexpr double largest = 0x1p15;  // a logit's gradient can equal the scale, and must fit fp16
  if (++scale.steady_steps == steps_before_growth) scale = {std::min(2 * scale.factor, largest), 0};
}

AdamWStep adamw_step(const OptimizerSettings& settings, int64_t step, double learning_rate, double gradient_norm,
                     double unscale) {
  const auto [beta1, beta2] = settings.betas;
  const double clipping = settings.clip_norm > 0 ? std::min(1.0, settings.clip_norm / (gradient_norm + 1e-6)) : 1.0;
  return {.gradient_scale = static_cast<float>(clipping * unscale),
          .decay = static_cast<float>(1 - learning_rate * settings.weight_decay),
          .mean_rate = static_cast<float>(1 - beta1),
          .variance_rate = static_cast<float>(1 - beta2),
          .step_size = static_cast<float>(learning_rate / (1 - std::pow(beta1, step))),
          .deviation_bias = static_cast<float>(std::sqrt(1 - std::pow(beta2, step))),
          .epsilon = static_cast<float>(settings.epsilon)};
}

}  // namespace pptrain
