#pragma once

// The parts that the attention kernels share. They follow FlashAttention-2: a block keeps 128 tokens of one head,
// 16 for each warp, and streams the other side past them through shared memory.
//
// Tiles lie on the micro-batch's own grid, across the borders of sequences, and a mask keeps the sequences apart.
// So short sequences fill tiles as well as long ones, and no access needs a bounds check.

#include "reductions.cuh"

namespace pptrain::cuda {

constexpr int resident_rows = 128;
constexpr int warp_rows = 16;
constexpr int attention_threads = resident_rows / warp_rows * warp_size;

PPTRAIN_DEVICE int lane() { return static_cast<int>(threadIdx.x % warp_size); }
PPTRAIN_DEVICE int first_row_of_warp() { return static_cast<int>(threadIdx.x / warp_size) * warp_rows; }
PPTRAIN_DEVICE int sequence_start(const int32_t* positions, int token) { return token - positions[token]; }

/// Rows of one head in shared memory. Vectors trade places within a row, so that ldmatrix meets no bank conflict.
template <int size>
struct Tile {
  Bf16* data;

  PPTRAIN_DEVICE Bf16* vector(int row, int index) const {
    return data + (row * size + (index ^ row % 8) * vector_size);
  }
  /// `row` is a multiple of 8.
  PPTRAIN_DEVICE Tile from(int row) const { return {data + static_cast<int64_t>(row) * size}; }

  template <int rows>
  PPTRAIN_DEVICE void start_loading(const Rows<const Bf16>& source, int first_row, int head) const {
    constexpr int per_row = size / vector_size;
    static_assert(rows * per_row % attention_threads == 0);
#pragma unroll
    for (int turn = 0; turn < rows * per_row / attention_threads; ++turn) {
      const int cell = turn * attention_threads + static_cast<int>(threadIdx.x);
      ptx::copy_async(vector(cell / per_row, cell % per_row),
                      source[first_row + cell / per_row] + (head * size + cell % per_row * vector_size));
    }
  }
};

/// A warp's 16 rows of fp32 values, spread over its lanes as mma leaves them. Four neighbouring lanes share two rows.
template <int columns>
struct Sums {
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
#pragma unroll
    for (int step = 0; step < size / 16; ++step) {
      uint32_t a[4];
      ptx::load_matrices(a, left.vector(lane() % 16, 2 * step + lane() / 16));
#pragma unroll
      for (int block = 0; block < columns / 8; block += 2) {
        uint32_t b[4];
        ptx::load_matrices(b, right.vector(8 * block + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        ptx::multiply_add(values[block], a, b[0], b[1]);
        ptx::multiply_add(values[block + 1], a, b[2], b[3]);
      }
    }
  }

  /// Adds weights x rows. Two neighbouring blocks of sums are laid out like mma's left factor, so they stay in
  /// registers.
  template <int count>
  PPTRAIN_DEVICE void add_weighted(const Sums<count>& weights, const Tile<columns>& rows) {
#pragma unroll
    for (int first = 0; first < count / 8; first += 2) {
      const float(&low)[4] = weights.values[first];
      const float(&high)[4] = weights.values[first + 1];
      const uint32_t a[4] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]),
                             pack(high[2], high[3])};
#pragma unroll
      for (int block = 0; block < columns / 8; block += 2) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, rows.vector(8 * first + lane() % 16, block + lane() / 16));
        ptx::multiply_add(values[block], a, b[0], b[1]);
        ptx::multiply_add(values[block + 1], a, b[2], b[3]);
      }
    }
  }

  PPTRAIN_DEVICE void store_head(const Rows<Bf16>& output, int first_row, int head, float factor) const {
#pragma unroll
    for (int block = 0; block < columns / 8; ++block) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Bf16* pair = output[first_row + row_of(i / 2)] + (head * columns + column_of(block, i));
        *reinterpret_cast<uint32_t*>(pair) = pack(values[block][i] * factor, values[block][i + 1] * factor);
      }
    }
  }
};

/// Shared memory for `resident` tiles that stay, and two pairs of `rows` rows that are loaded and used in turn.
template <int size, int resident, int rows>
struct TileStream {
  static constexpr size_t bytes = sizeof(Bf16) * size * (resident * resident_rows + 4 * rows);

  static PPTRAIN_DEVICE Tile<size> resident_tile(int index) {
    return Tile<size>{shared_memory<Bf16>()}.from(index * resident_rows);
  }

  /// Calls `load` and `use` with (turn, first tile, second tile). Each load runs under the use before it.
  template <class Load, class Use>
  static PPTRAIN_DEVICE void run(int turns, const Load& load, const Use& use) {
    const auto tile = [](int turn, int which) { return resident_tile(resident).from((turn % 2 * 2 + which) * rows); };
    load(0, tile(0, 0), tile(0, 1));
    for (int turn = 0; turn < turns; ++turn) {
      ptx::wait_for_copies();
      __syncthreads();  // this pair has arrived, and nobody still uses the other
      if (turn + 1 < turns) load(turn + 1, tile(turn + 1, 0), tile(turn + 1, 1));
      use(turn, tile(turn, 0), tile(turn, 1));
    }
  }
};

/// What every attention kernel reads.
struct AttentionInput {
  explicit AttentionInput(const Attention& attention)
      : qkv(attention.qkv),
        positions(attention.positions.row<int32_t>()),
        tokens(static_cast<int>(attention.qkv.rows)),
        query_heads(attention.heads.query_heads),
        key_heads(attention.heads.key_heads),
        scale(attention.scale) {
    expect(tokens % resident_rows == 0, "whole tiles of tokens");
    expect(attention.heads.size == 64 || attention.heads.size == 128, "a head size that has a kernel");
  }

  PPTRAIN_DEVICE int group() const { return query_heads / key_heads; }
  LaunchShape shape(const char* name, cudaStream_t stream, int heads, size_t shared_bytes) const {
    return {name, stream, dim3(heads, tokens / resident_rows), attention_threads, shared_bytes};
  }

  Rows<const Bf16> qkv;
  const int32_t* positions;
  int tokens;
  int query_heads;
  int key_heads;
  float scale;
};

/// The queries of a block that keeps them. Late ones see the most keys, so their blocks start first.
struct QueryBlock {
  PPTRAIN_DEVICE explicit QueryBlock(const AttentionInput& input)
      : head(static_cast<int>(blockIdx.x)),
        first(static_cast<int>(gridDim.y - 1 - blockIdx.y) * resident_rows),
        warp_first(first + first_row_of_warp()),
        starts{sequence_start(input.positions, query(0)), sequence_start(input.positions, query(1))} {}

  PPTRAIN_DEVICE int query(int side) const { return warp_first + Sums<8>::row_of(side); }
  PPTRAIN_DEVICE bool sees(int side, int key) const { return key >= starts[side] && key <= query(side); }

  /// Calls `use(first key, keys, values)` for each tile in which the warp's queries see a key.
  template <int size, int resident, int rows, class Use>
  PPTRAIN_DEVICE void stream_keys(const AttentionInput& input, const Use& use) const {
    const int first_key = sequence_start(input.positions, first) / rows * rows;
    const int warp_start = sequence_start(input.positions, warp_first);
    const int key_head = input.query_heads + head / input.group();
    TileStream<size, resident, rows>::run(
        (first + resident_rows - first_key) / rows,
        [&](int turn, const Tile<size>& keys, const Tile<size>& values) {
          keys.template start_loading<rows>(input.qkv, first_key + turn * rows, key_head);
          values.template start_loading<rows>(input.qkv, first_key + turn * rows, key_head + input.key_heads);
        },
        [&](int turn, const Tile<size>& keys, const Tile<size>& values) {
          const int key = first_key + turn * rows;
          if (key < warp_first + warp_rows && key + rows > warp_start) use(key, keys, values);
        });
  }

  int head;
  int first;
  int warp_first;
  int starts[2];
};

}  // namespace pptrain::cuda
