#pragma once

// The Hadamard rotation and the rounding that both sides of an 8-bit product pass.

#include "pptrain/core/frozen_product.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

/// The transform of blocks of `size`, which neighbouring lanes hold, without its factor of 1 / sqrt(size).
/// The whole warp calls it.
PPTRAIN_DEVICE Vector rotated(Vector own, int size) {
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

PPTRAIN_DEVICE void store_codes(Place<int8_t> place, const Vector& values, float largest) {
  const float factor = largest > 1e-30F ? __fdividef(operand_levels, largest) : 0;
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < vector_size; ++i) {
    // Adding 1.5 x 2^23 leaves the nearest whole number in the low bits.
    words[i / 4] |= (__float_as_uint(values[i] * factor + 0x1.8p23F) & 255U) << (8 * (i % 4));
  }
  *reinterpret_cast<uint2*>(place.address) = {words[0], words[1]};
}

/// An Operand's codes, for a kernel that has a block for each row.
class OperandRows {
 public:
  OperandRows(const Operand& operand)
      : codes_(operand.codes),
        largest_(operand.largest),
        columns_(static_cast<int>(operand.values.columns)),
        size_(rotation_size(columns_)) {}

  /// The whole block calls it. Each thread reads only the columns of `for_my_columns`, so it may just have written
  /// them.
  template <class T>
  PPTRAIN_DEVICE void encode(Place<T> row) const {
    if (!codes_.data) return;
    uint32_t bits = 0;
    for_my_rotated(row, [&](const Vector& values, int /*column*/) { bits = largest_bits(values, bits); });
    const float largest = __uint_as_float(reduce_block(bits, Largest()));
    if (threadIdx.x == 0) largest_[0][blockIdx.x] = largest;
    for_my_rotated(
        row, [&](const Vector& values, int column) { store_codes(codes_[blockIdx.x] + column, values, largest); });
  }

 private:
  template <class T, class Use>
  PPTRAIN_DEVICE void for_my_rotated(Place<T> row, const Use& use) const {
    for (int first = warp() * warp_size * vector_size; first < columns_; first += blockDim.x * vector_size) {
      const int column = first + lane() * vector_size;
      const Vector values = rotated(column < columns_ ? load(row + column) : Vector{}, size_);
      if (column < columns_) use(values, column);
    }
  }

  Rows<int8_t> codes_;
  Rows<float> largest_;
  int columns_;
  int size_;
};

}  // namespace pptrain::cuda
