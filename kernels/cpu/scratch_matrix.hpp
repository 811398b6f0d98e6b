#pragma once

#include "cpu_backend.hpp"

namespace pptrain::cpu {

/// Grows the buffer if need be.
inline Tensor matrix_in(AlignedBuffer& buffer, int64_t rows, int64_t columns) {
  const size_t lines = divide_up(rows * columns * size_of(DType::f32), sizeof(CacheLine));
  if (buffer.size() < lines) buffer.resize(lines);
  return {reinterpret_cast<std::byte*>(buffer.data()), DType::f32, rows, columns, columns};
}

}  // namespace pptrain::cpu
