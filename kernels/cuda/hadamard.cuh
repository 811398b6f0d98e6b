#pragma once

// The Hadamard rotation and the rounding that both sides of an 8-bit product pass.

#include "pptrain/backend/frozen_matmul.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

/// The transform of blocks of `size`, which neighbouring lanes hold, without its factor of 1 / sqrt(size).
/// The whole warp calls it.
PPTRAIN_DEVICE Vector hadamard(Vector own, int size) {
#pragma unroll
  for (int distance = 1; distance < vector_size; distance *= 2) {
    own = make_vector(
        [&](int i) { return (i & distance) == 0 ? own[i] + own[i ^ distance] : own[i ^ distance] - own[i]; });
  }
  for (int distance = 1; distance < size / vector_size; distance *= 2) {
    Vector other = own;
    ptx::exchange(other.values, distance);
    own = other + own * ((lane() & distance) == 0 ? 1.0F : -1.0F);
  }
  return own;
}

PPTRAIN_DEVICE void store_codes(Place<int8_t> place, const Vector& values, float absmax) {
  const float factor = absmax > 1e-30F ? __fdividef(input_levels, absmax) : 0;
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < vector_size; ++i) {
    // Adding 1.5 x 2^23 leaves the nearest whole number in the low bits.
    words[i / 4] |= (__float_as_uint(values[i] * factor + 0x1.8p23F) & 255U) << (8 * (i % 4));
  }
  *reinterpret_cast<uint2*>(place.address) = {words[0], words[1]};
}

/// An QuantizedInput's codes, for a kernel that has a block for each row.
class QuantizedRows {
 public:
  QuantizedRows(const QuantizedInput& quantized)
      : codes_(quantized.codes),
        absmax_(quantized.absmax),
        columns_(static_cast<int>(quantized.values.columns)),
        size_(hadamard_size(columns_)) {}

  /// The whole block calls it. Each thread reads only the columns of `for_my_columns`, so it may just have written
  /// them.
  template <class T>
  PPTRAIN_DEVICE void quantize_input(Place<T> row) const {
    if (!codes_.data) return;
    uint32_t bits = 0;
    for_my_hadamard_blocks(row, [&](const Vector& values, int /*column*/) { bits = absmax_bits(values, bits); });
    const float absmax = __uint_as_float(reduce_block(bits, Max()));
    if (threadIdx.x == 0) absmax_[0][blockIdx.x] = absmax;
    for_my_hadamard_blocks(
        row, [&](const Vector& values, int column) { store_codes(codes_[blockIdx.x] + column, values, absmax); });
  }

 private:
  template <class T, class Use>
  PPTRAIN_DEVICE void for_my_hadamard_blocks(Place<T> row, const Use& use) const {
    for (int first = warp() * warp_size * vector_size; first < columns_; first += blockDim.x * vector_size) {
      const int column = first + lane() * vector_size;
      const Vector values = hadamard(column < columns_ ? load(row + column) : Vector{}, size_);
      if (column < columns_) use(values, column);
    }
  }

  Rows<int8_t> codes_;
  Rows<float> absmax_;
  int columns_;
  int size_;
};

}  // namespace pptrain::cuda
