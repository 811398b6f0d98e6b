#pragma once

// Decodes NF4 or MXFP4 into an MMA's 16-bit operands, in registers.

#include "pptrain/backend/mxfp4.hpp"
#include "pptrain/backend/nf4.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {

/// Where `mask` is set, the bits of `set`, and elsewhere those of `clear`. Unlike `?:`, it never becomes a branch.
PPTRAIN_DEVICE uint32_t blend_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

/// How a matrix's codes are read. The formats differ only in the operands of the same instructions, so one kernel
/// serves both.
class NibbleCodes {
 public:
  NibbleCodes(bool is_mxfp4, DType precision)
      : pair_selectors_{is_mxfp4 ? 0x5140U : 0x4051U, is_mxfp4 ? 0x7362U : 0x6273U},
        trade_distance_(is_mxfp4 ? 12 : 20),
        traded_down_(is_mxfp4 ? 0xf0f0U : 0x0f0fU),
        traded_(traded_down_ | traded_down_ << trade_distance_) {
    for (uint32_t code = 0; code < nf4::level_count; ++code) {
      const float level = is_mxfp4 ? mxfp4::level_of(code) : nf4::Levels().values[code];
      uint16_t bits = 0;
      convert(&level, DType::f32, &bits, precision, 1);
      level_bytes_[0][code / 4] |= (bits & 0xffU) << (code % 4 * 8);
      level_bytes_[1][code / 4] |= static_cast<uint32_t>(bits >> 8U) << (code % 4 * 8);
    }
  }

  /// A permutation takes one constant at most. Made to look different in each thread (threadIdx.y is 0), its other
  /// half of the table stays in a register.
  PPTRAIN_DEVICE NibbleCodes pinned() const {
    NibbleCodes own = *this;
#pragma unroll
    for (int i = 0; i < 4; ++i) own.level_bytes_[i / 2][(i % 2) << 1] += threadIdx.y;
    return own;
  }

  /// Each byte of the word becomes a pair of levels. It looks up four at a time, in registers.
  PPTRAIN_DEVICE void decode(uint32_t word, uint32_t (&pairs)[4]) const {
    const uint32_t among_eight = word & 0x77777777U;
    const uint32_t which_eight = (word >> 1U & 0x44444444U) | 0x32103210U;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto look_up = [&](const uint32_t(&table)[4]) {
        const uint32_t index = among_eight >> (16 * half);
        return ptx::permute_bytes(ptx::permute_bytes(table[0], table[1], index),
                                  ptx::permute_bytes(table[2], table[3], index), which_eight >> (16 * half));
      };
      const uint32_t low = look_up(level_bytes_[0]);
      const uint32_t high = look_up(level_bytes_[1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) pairs[2 * half + i] = ptx::permute_bytes(low, high, pair_selectors_[i]);
    }
  }

  /// From four columns of one row in the low half and of the next in the high half, to bytes that hold both rows of
  /// the columns 0, 2, 1 and 3.
  PPTRAIN_DEVICE uint32_t pair_rows(uint32_t word) const {
    return blend_bits(traded_, blend_bits(traded_down_, word >> trade_distance_, word << trade_distance_), word);
  }

 private:
  uint32_t pair_selectors_[2];  ///< they put a byte's first code into a pair's low half
  uint32_t trade_distance_;
  uint32_t traded_down_;
  uint32_t traded_;
  uint32_t level_bytes_[2][4] = {};  ///< the low and the high bytes of the levels
};

}  // namespace pptrain::cuda
