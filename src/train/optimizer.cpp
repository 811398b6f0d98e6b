#include "pptrain/train/optimizer.hpp"

#include <algorithm>
#include <numbers>

namespace pptrain {

double learning_rate_at(const OptimizerSettings& settings, int64_t step, int64_t steps) {
  const int64_t warmup = settings.warmup_steps.value_or(std::min<int64_t>(divide_up(steps, 20), 100));
  const double peak = settings.learning_rate;
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  // It would reach 0 one step after the last, so that every step learns.
  const double progress = static_cast<double>(step - 1 - warmup) / static_cast<double>(steps - warmup);
  if (settings.schedule == RateSchedule::cosine) return peak * (1 + std::cos(std::numbers::pi * progress)) / 2;
  return settings.schedule == RateSchedule::linear ? peak * (1 - progress) : peak;
}

AdamWStep adamw_step(const OptimizerSettings& settings, int64_t step, double learning_rate, double gradient_norm) {
  const auto [beta1, beta2] = settings.betas;
  const double clipping = settings.clip_norm > 0 ? std::min(1.0, settings.clip_norm / (gradient_norm + 1e-6)) : 1.0;
  return {static_cast<float>(clipping),
          static_cast<float>(1 - learning_rate * settings.weight_decay),
          static_cast<float>(1 - beta1),
          static_cast<float>(1 - beta2),
          static_cast<float>(learning_rate / (1 - std::pow(beta1, step))),
          static_cast<float>(std::sqrt(1 - std::pow(beta2, step))),
          static_cast<float>(settings.epsilon)};
}

}  // namespace pptrain
