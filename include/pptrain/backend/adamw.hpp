#pragma once

#include <cmath>

#include "pptrain/base/numbers.hpp"

namespace pptrain {

/// One step of AdamW with PyTorch's arithmetic. The host works out the factors in double precision. By default, it
/// changes nothing.
struct AdamWStep {
  float gradient_scale = 0;  ///< from clipping
  float decay = 1;           ///< 1 - learning rate * weight decay
  float mean_rate = 0;       ///< 1 - beta1
  float variance_rate = 0;   ///< 1 - beta2
  float step_size = 0;       ///< learning rate / (1 - beta1^step)
  float deviation_bias = 1;  ///< sqrt(1 - beta2^step)
  float epsilon = 1;

  PPTRAIN_SHARED void apply(float gradient, float& weight, float& mean, float& variance) const {
    gradient *= gradient_scale;
    mean += mean_rate * (gradient - mean);
    variance += variance_rate * (gradient * gradient - variance);
    weight = weight * decay - step_size * mean / (sqrtf(variance) / deviation_bias + epsilon);
  }
};

}  // namespace pptrain
