#pragma once

#include <vector>

#include "pptrain/backend/frozen_matmul.hpp"

namespace pptrain::cpu {

constexpr int lanes = 8;
using Lanes = float __attribute__((vector_size(lanes * sizeof(float)), aligned(sizeof(float)), may_alias));

/// The calling thread's scratch buffer. The next call reuses it.
inline float* floats(int64_t count) {
  thread_local std::vector<float> buffer;
  if (std::ssize(buffer) < count) buffer.resize(count);
  return buffer.data();
}

/// Writes the weights of one row of a quantized matrix.
void dequantize_row(const FrozenMatrix& matrix, int64_t row, float* weights);
/// Writes one block of `lanes` rows transposed: each of its columns lies `stride` after the one before.
void dequantize_columns(const FrozenMatrix& matrix, int64_t first_row, int64_t block, float* columns, int64_t stride);

}  // namespace pptrain::cpu
