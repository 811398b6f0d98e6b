#pragma once

// The NF4 format of bitsandbytes: blocks of 64 weights, scaled by their absmax.
// A byte holds two codes, the even column in its high half.

#include <cfloat>

#include "pptrain/base/numbers.hpp"

namespace pptrain::nf4 {

inline constexpr int level_count = 16;

/// A table of its own type, so that a kernel can take it as an argument.
struct Levels {
  float values[level_count] = {-1.0F,
                               -0.6961928009986877F,
                               -0.5250730514526367F,
                               -0.39491748809814453F,
                               -0.28444138169288635F,
                               -0.18477343022823334F,
                               -0.09105003625154495F,
                               0.0F,
                               0.07958029955625534F,
                               0.16093020141124725F,
                               0.24611230194568634F,
                               0.33791524171829224F,
                               0.44070982933044434F,
                               0.5626170039176941F,
                               0.7229568362236023F,
                               1.0F};
};

/// bitsandbytes multiplies by the reciprocal, which rounds differently from a division.
PPTRAIN_SHARED float inverse_scale(float absmax) { return absmax < FLT_MIN ? 0.0F : 1.0F / absmax; }

/// The nearest level to a weight that was scaled into [-1, 1].
PPTRAIN_SHARED uint32_t nearest_code(float scaled) {
  constexpr Levels levels;
  uint32_t code = 0;
  for (int i = 0; i + 1 < level_count; ++i) code += scaled > 0.5F * (levels.values[i] + levels.values[i + 1]) ? 1 : 0;
  return code;
}

}  // namespace pptrain::nf4
