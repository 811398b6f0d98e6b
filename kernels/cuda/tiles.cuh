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

  /// Calls `body(value, block, i)`; the value lies in row_of(i / 2) and column_of(block, i).
  template <class Body>
  PPTRAIN_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int block = 0; block < columns / 8; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(values[block][i], block, i);
    }
  }

  /// Adds left x right^T, for 16 rows of `left` and `columns` rows of `right`.
  template <int size>
  PPTRAIN_DEVICE void add_scores(const Tile<size>& left, const Tile<size>& right) {
#pragma unroll 8
    for (int step = 0; step < size / 16; ++step) {
      uint32_t a[4];
      ptx::load_matrices(a, left.vector(lane() % 16, 2 * step + lane() / 16));
#pragma unroll
      for (int block = 0; block < columns / 8; block += 2) {
        uint32_t b[4];
        ptx::load_matrices(b, right.vector(8 * block + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        mma<is_f16>(values[block], a, b[0], b[1]);
        mma<is_f16>(values[block + 1], a, b[2], b[3]);
      }
    }
  }

  /// Adds a x 16 rows of a tile.
  template <int size>
  PPTRAIN_DEVICE void add_rows(const uint32_t (&a)[4], const Tile<size>& rows, int first_row, int first_column = 0) {
#pragma unroll
    for (int block = 0; block < columns / 8; block += 2) {
      uint32_t b[4];
      ptx::load_matrices_transposed(b, rows.vector(first_row + lane() % 16, first_column / 8 + block + lane() / 16));
      mma<is_f16>(values[block], a, b[0], b[1]);
      mma<is_f16>(values[block + 1], a, b[2], b[3]);
    }
  }

  /// Adds weights x rows, from the column `first_column` on. Two neighbouring blocks of sums are laid out like mma's
  /// left factor, so they stay in registers.
  template <int count, int size>
  PPTRAIN_DEVICE void add_weighted(const Accumulator<count, is_f16>& weights, const Tile<size>& rows,
                                   int first_column = 0) {
#pragma unroll
    for (int first = 0; first < count / 8; first += 2) {
      const float(&low)[4] = weights.values[first];
      const float(&high)[4] = weights.values[first + 1];
      const uint32_t a[4] = {pack(low[0], low[1], is_f16), pack(low[2], low[3], is_f16), pack(high[0], high[1], is_f16),
                             pack(high[2], high[3], is_f16)};
      add_rows(a, rows, 8 * first, first_column);
    }
  }

  PPTRAIN_DEVICE void store_head(const Rows<Half>& output, int first_row, int head, int head_size, float factor,
                                 int first_column = 0) const {
#pragma unroll
    for (int block = 0; block < columns / 8; ++block) {
      if (first_column + 8 * block >= head_size) break;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Half& pair = output[first_row + row_of(i / 2)][head * head_size + first_column + column_of(block, i)];
        reinterpret_cast<uint32_t&>(pair) = pack(values[block][i] * factor, values[block][i + 1] * factor, is_f16);
      }
    }
  }
};

}  // namespace pptrain::cuda
