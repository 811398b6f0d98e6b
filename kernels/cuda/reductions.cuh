#pragma once

#include <algorithm>

#include "vectors.cuh"

namespace pptrain::cuda {

struct Sum {
  template <class T>
  PPTRAIN_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  PPTRAIN_DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

struct Min {
  template <class T>
  PPTRAIN_DEVICE T operator()(T a, T b) const {
    return a < b ? a : b;
  }
};

/// Over each group of `lanes` neighbours. The whole warp must call it, and every lane gets its group's result.
template <int lanes, class T, class Combine>
PPTRAIN_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
}

constexpr size_t block_reduction_bytes = warp_size * sizeof(double);

/// In a fixed order, so that it repeats to the bit. Every thread gets the result.
template <class T, class Combine>
PPTRAIN_DEVICE T reduce_block(T value, Combine combine) {
  T* by_warp = shared_memory<T>();
  value = reduce_lanes<warp_size>(value, combine);
  if (threadIdx.x % warp_size == 0) by_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  value = by_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp) value = combine(value, by_warp[warp]);
  __syncthreads();  // the next reduction writes to the same place
  return value;
}

/// A block for each row.
inline LaunchShape row_blocks(const char* name, cudaStream_t stream, const Tensor& tensor) {
  expect(tensor.columns % vector_size == 0, "rows of whole vectors");
  const int64_t threads = std::min<int64_t>(round_up(tensor.columns / vector_size, warp_size), 512);
  return {name, stream, static_cast<unsigned>(tensor.rows), static_cast<unsigned>(threads), block_reduction_bytes};
}

/// Calls `body` with the first column of each of the calling thread's vectors in its block's row.
template <class Body>
PPTRAIN_DEVICE void for_my_columns(int columns, const Body& body) {
  for (int column = threadIdx.x * vector_size; column < columns; column += blockDim.x * vector_size) body(column);
}

}  // namespace pptrain::cuda
