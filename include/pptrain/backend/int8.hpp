#pragma once

// int8 storage: NF4's blocks and scales, with uniform levels from -127 to 127. A scale for each 64 weights keeps the
// accuracy that one scale for a whole row loses on models with outliers, such as Llama 3 70B.

#include <cmath>

#include "pptrain/base/numbers.hpp"

namespace pptrain::int8 {

inline constexpr float largest_code = 127;
/// A code is stored with this added, so that it is never negative.
inline constexpr float offset = 128;

/// For a weight that was scaled into [-1, 1]. NaN becomes 0; its block's scale carries it.
PPTRAIN_SHARED uint32_t nearest_code(float scaled) {
  // A fused multiply-add would round ties differently from one device to the next.
  const float code = rintf(scaled * largest_code) + offset;
  return code > 0 ? static_cast<int32_t>(code) : 0;
}

PPTRAIN_SHARED float level_of(uint32_t code) { return (static_cast<float>(code) - offset) * (1 / largest_code); }

}  // namespace pptrain::int8
