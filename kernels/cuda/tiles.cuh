#pragma once

// Products on the tensor cores, from tiles in shared memory into a warp's registers.

#include "vectors.cuh"

namespace pptrain::cuda {

constexpr int warp_rows = 16;
PPTRAIN_DEVICE int first_row_of_warp() { return warp() * warp_rows; }

/// Rows of `size` in shared memory. Vectors trade places within a row, so that ldmatrix meets no bank conflict.
template <int size>
struct Tile {
  Half* data;

  PPTRAIN_DEVICE Half* vector(int row, int index) const {
    constexpr int rows_in_a_line = size < 64 ? 64 / size : 1;
    return data + (row * size + (index ^ row % 8 / rows_in_a_line) * vector_size);
  }
  /// `row` is a multiple of 8.
  PPTRAIN_DEVICE Tile from(int row) const { return {data + static_cast<int64_t>(row) * size}; }

  /// The whole block calls it. Where `exists(row, column)` fails, the tile gets zeros.
  template <class Exists>
  PPTRAIN_DEVICE void start_loading_where(const Rows<const Half>& source, int first_row, int rows, int first_column,
                                          const Exists& exists) const {
    constexpr unsigned per_row = size / vector_size;
    const auto index = static_cast<int>(threadIdx.x % per_row);
    for (auto row = static_cast<int>(threadIdx.x / per_row); row < rows;
         row += static_cast<int>(blockDim.x / per_row)) {
      const Half* from_global = &source[first_row + row][first_column + index * vector_size];
      if (!exists(row, index * vector_size)) {
        store_bits(vector(row, index), {});
      } else if (ptx::is_turing()) {
        store_bits(vector(row, index), load_bits(from_global));
      } else {
        ptx::copy_async(vector(row, index), from_global);
      }
    }
  }

  PPTRAIN_DEVICE void start_loading(const Rows<const Half>& source, int first_row, int rows, int head,
                                    int head_size) const {
    start_loading_where(source, first_row, rows, head * head_size,
                        [&](int /*row*/, int column) { return column < head_size; });
  }
};

/// The whole block waits for all that it has started to load.
PPTRAIN_DEVICE void await_tiles() {
  if (!ptx::is_turing()) ptx::wait_for_copies();
  __syncthreads();
}

/// A warp's 16 rows of fp32 values, spread over its lanes as mma leaves them. Four neighbouring lanes share two rows.
template <int columns, bool is_f16>
struct Accumulator {
  float values[columns / 8][4] = {};

  static PPTRAIN_DEVICE int row_of(int side) { return lane() / 4 + 8 * side; }
  static PPTRAIN_DEVICE int column_of(int block, int i) { return 8 * block + 2 * (lane() % 4) + i % 2; }

  /// Adds a x 16 rows of a tile.
  template <int size>
  PPTRAIN_DEVICE void add_rows(const uint32_t (&a)[4], const Tile<size>& rows, int first_row) {
#pragma unroll
    for (int block = 0; block < columns / 8; block += 2) {
      uint32_t b[4];
      ptx::load_matrices_transposed(b, rows.vector(first_row + lane() % 16, block + lane() / 16));
      mma<is_f16>(values[block], a, b[0], b[1]);
      mma<is_f16>(values[block + 1], a, b[2], b[3]);
    }
  }
};

}  // namespace pptrain::cuda
