#pragma once

// The Hadamard transform and the rounding that both sides of an int8 matmul pass.

#include "pptrain/backend/frozen_matmul.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

/// A vector in bf16 or fp16, two values to a word.
using Pairs = uint32_t[vector_size / 2];

/// The transform of blocks of 64, 128 or 256 in Sylvester order, without its factor of 1 / sqrt(size).
///
/// Lane l holds values 8 l to 8 l + 7 of 256, before and after. The transform treats all bits of that index alike, so
/// one pair of MMAs sums over four of them and a second pair over the other four. The first pair's accumulators are
/// already laid out as the second's operands, so no value changes lanes.
class Hadamard {
 public:
  PPTRAIN_DEVICE Hadamard(int size, bool is_f16) : is_f16_(is_f16) {
    // The first stage takes means, which cannot overflow in fp16. The second restores the factor.
    fill(first_, 16, 1.0F / 16);
    fill(second_, size / 16, 16);
  }

  /// The whole warp calls it.
  PPTRAIN_DEVICE Vector operator()(const Pairs& values) const {
    return is_f16_ ? transform<true>(values) : transform<false>(values);
  }

  /// The largest magnitude among `so_far` and the lane's part of the transform.
  PPTRAIN_DEVICE float absmax(const Pairs& values, float so_far) const {
    const Vector transformed = (*this)(values);
#pragma unroll
    for (const float value : transformed.values) so_far = ptx::max_magnitude(so_far, value);
    return so_far;
  }

 private:
  /// An MMA's left operand that transforms groups of `mixed` indices: 4, 8 or all 16. Bit 3 is always summed over.
  PPTRAIN_DEVICE void fill(uint32_t (&matrix)[4], int mixed, float magnitude) const {
    const uint32_t bits = mixed / 2 - 1;
    const uint32_t row = lane() / 4;
    const uint32_t column = lane() % 4 * 2;
    const float even = ((row ^ column) & ~bits) != 0          ? 0
                       : __popc(row & column & bits) % 2 == 0 ? magnitude
                                                              : -magnitude;
    const uint32_t quarter = pack(even, row % 2 == 0 ? even : -even, is_f16_);
    // Three quarters are equal. The shuffles change nothing, but keep each in a register of its own, where ptxas would
    // otherwise make them anew before every MMA.
#pragma unroll
    for (int i = 0; i < 4; ++i)
      matrix[i] = __shfl_sync(all_lanes, i < 3 ? quarter : quarter ^ 0x80008000U, lane() + i * warp_size);
  }

  template <bool is_f16>
  PPTRAIN_DEVICE Vector transform(const Pairs& values) const {
    uint32_t means[2][2] = {};
#pragma unroll
    for (size_t half = 0; half < 2; ++half) {
      const uint32_t b0 = values[2 * half];
      const uint32_t b1 = values[2 * half + 1];
      if constexpr (!is_f16) {
        float sums[4] = {};
        mma<false>(sums, first_, b0, b1);
        means[half][0] = pack(sums[0], sums[1], false);
        means[half][1] = pack(sums[2], sums[3], false);
      } else if (ptx::is_turing()) {
        ptx::mma_k8_to_f16(means[half], first_[0], first_[1], b0);
        ptx::mma_k8_to_f16(means[half], first_[2], first_[3], b1);
      } else {
        ptx::mma_to_f16(means[half], first_, b0, b1);
      }
    }
    float sums[2][4] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) mma<is_f16>(sums[part], second_, means[0][part], means[1][part]);
    return make_vector([&](int i) { return sums[i / 2 % 2][i / 4 * 2 + i % 2]; });
  }

  bool is_f16_;
  uint32_t first_[4];
  uint32_t second_[4];
};

/// What brings a row of this absmax into int8's range.
PPTRAIN_DEVICE float code_factor(float absmax) { return absmax > 1e-30F ? __fdividef(input_levels, absmax) : 0; }

PPTRAIN_DEVICE uint2 int8_codes(const Vector& values, float factor) {
  // Adding 1.5 x 2^23 leaves the nearest whole number in the low byte.
  const auto code = [&](int i) { return __float_as_uint(fmaf(values[i], factor, 0x1.8p23F)); };
  const auto two = [&](int i) { return ptx::permute_bytes(code(i), code(i + 1), 0x40); };
  return {ptx::permute_bytes(two(0), two(2), 0x5410), ptx::permute_bytes(two(4), two(6), 0x5410)};
}

}  // namespace pptrain::cuda
