#pragma once

// MXFP4: blocks of 32 weights, each scaled by a power of two. A byte holds two codes, the even column in its low half.

#include <cstring>

#include "pptrain/base/numbers.hpp"

namespace pptrain::mxfp4 {

/// A code is a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
PPTRAIN_SHARED float level_of(uint32_t code) {
  constexpr uint32_t doubled = 0xc8643210U;
  return static_cast<float>(doubled >> (code % 8 * 4) & 15U) * (code < 8 ? 0.5F : -0.5F);
}

/// 2^(exponent - 127), flushed to zero where that is subnormal.
PPTRAIN_SHARED float scale_of(uint8_t exponent) {
  const uint32_t bits = uint32_t{exponent} << 23U;
  float scale = 0;
  memcpy(&scale, &bits, sizeof scale);
  return scale;
}

}  // namespace pptrain::mxfp4
