#pragma once

// The parts that the attention kernels share. They follow FlashAttention-2: a block keeps up to 128 tokens of one head,
// 16 for each warp, and streams the other side past them through shared memory.
//
// Tiles lie on the micro-batch's own grid, across the borders of sequences, and a mask keeps the sequences apart.
// So short sequences fill tiles as well as long ones, and no row needs a bounds check. Tiles are 64, 128 or 256 wide,
// and narrower heads are filled up with zeros.

#include "pptrain/core/operations.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

constexpr int most_resident_rows = 128;
constexpr int warp_rows = 16;
constexpr int most_attention_threads = most_resident_rows / warp_rows * warp_size;

PPTRAIN_DEVICE int resident_rows() { return static_cast<int>(blockDim.x) / warp_size * warp_rows; }
PPTRAIN_DEVICE int first_row_of_warp() { return warp() * warp_rows; }

/// What every attention kernel reads.
struct AttentionInput {
  explicit AttentionInput(const Attention& attention)
      : qkv(attention.qkv),
        positions(attention.positions),
        tokens(static_cast<int>(attention.qkv.rows)),
        query_heads(attention.heads.query_heads),
        key_heads(attention.heads.key_heads),
        head_size(attention.heads.size),
        window(attention.window),
        scale(attention.scale),
        cap(attention.cap) {}

  PPTRAIN_DEVICE int group() const { return query_heads / key_heads; }
  /// How many earlier keys a query sees.
  PPTRAIN_DEVICE int reach(int query) const { return positions[0][query] < window ? positions[0][query] : window - 1; }
  PPTRAIN_DEVICE int first_key(int query) const { return query - reach(query); }
  PPTRAIN_DEVICE float score(float product) const { return capped(product * scale, cap); }
  /// The gradient of a score before its cap, which follows from its weight and so needs no registers of its own.
  PPTRAIN_DEVICE float uncapped(float gradient, float weight, float log_sum) const {
    return cap == 0 || weight == 0 ? gradient : gradient * slope_of_cap(logf(weight) + log_sum, cap);
  }

  Rows<const Half> qkv;
  Rows<const int32_t> positions;
  int tokens;
  int query_heads;
  int key_heads;
  int head_size;
  int window;
  float scale;
  float cap;
};

/// Rows of one head in shared memory. Vectors trade places within a row, so that ldmatrix meets no bank conflict.
template <int size>
struct Tile {
  Half* data;

  PPTRAIN_DEVICE Half* vector(int row, int index) const {
    return data + (row * size + (index ^ row % 8) * vector_size);
  }
  /// `row` is a multiple of 8.
  PPTRAIN_DEVICE Tile from(int row) const { return {data + static_cast<int64_t>(row) * size}; }

  PPTRAIN_DEVICE void start_loading(const Rows<const Half>& source, int first_row, int rows, int head,
                                    int head_size) const {
    constexpr unsigned per_row = size / vector_size;
    const auto index = static_cast<int>(threadIdx.x % per_row);
    for (auto row = static_cast<int>(threadIdx.x / per_row); row < rows;
         row += static_cast<int>(blockDim.x / per_row)) {
      const Half* from_global = &source[first_row + row][head * head_size + index * vector_size];
      if (index * vector_size >= head_size) {
        store_bits(vector(row, index), {});
      } else if (ptx::is_turing()) {
        store_bits(vector(row, index), load_bits(from_global));
      } else {
        ptx::copy_async(vector(row, index), from_global);
      }
    }
  }
};

/// A warp's 16 rows of fp32 values, spread over its lanes as mma leaves them. Four neighbouring lanes share two rows.
template <int columns, bool is_f16>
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
#pragma unroll 8
    for (int step = 0; step < size / 16; ++step) {
      uint32_t a[4];
      ptx::load_matrices(a, left.vector(lane() % 16, 2 * step + lane() / 16));
#pragma unroll
      for (int block = 0; block < columns / 8; block += 2) {
        uint32_t b[4];
        ptx::load_matrices(b, right.vector(8 * block + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        multiply_add<is_f16>(values[block], a, b[0], b[1]);
        multiply_add<is_f16>(values[block + 1], a, b[2], b[3]);
      }
    }
  }

  /// Adds weights x rows, from the column `first_column` on. Two neighbouring blocks of sums are laid out like mma's
  /// left factor, so they stay in registers.
  template <int count, int size>
  PPTRAIN_DEVICE void add_weighted(const Sums<count, is_f16>& weights, const Tile<size>& rows, int first_column = 0) {
#pragma unroll
    for (int first = 0; first < count / 8; first += 2) {
      const float(&low)[4] = weights.values[first];
      const float(&high)[4] = weights.values[first + 1];
      const uint32_t a[4] = {pack(low[0], low[1], is_f16), pack(low[2], low[3], is_f16), pack(high[0], high[1], is_f16),
                             pack(high[2], high[3], is_f16)};
#pragma unroll
      for (int block = 0; block < columns / 8; block += 2) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, rows.vector(8 * first + lane() % 16, first_column / 8 + block + lane() / 16));
        multiply_add<is_f16>(values[block], a, b[0], b[1]);
        multiply_add<is_f16>(values[block + 1], a, b[2], b[3]);
      }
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

/// Shared memory for two pairs of `streamed` rows that are loaded and used in turn, and `resident` tiles that stay.
template <int size, int resident, int streamed>
struct TileStream {
  static constexpr int rows = streamed;

  /// With as many resident rows as the card's shared memory holds.
  static LaunchShape shape(const char* name, cudaStream_t stream, int blocks_across, int tokens, size_t most_shared) {
    const auto bytes = [](int kept) { return sizeof(Half) * size * (resident * kept + 4 * rows); };
    expect(tokens % most_resident_rows == 0, "whole tiles of tokens");
    int kept = most_resident_rows;
    while (bytes(kept) > most_shared && kept > rows) kept /= 2;
    return {name, stream, dim3(blocks_across, tokens / kept), static_cast<unsigned>(kept / warp_rows * warp_size),
            bytes(kept)};
  }

  static PPTRAIN_DEVICE Tile<size> resident_tile(int index) {
    return Tile<size>{shared_memory<Half>()}.from(4 * rows + index * resident_rows());
  }

  /// Calls `load` and `use` with (turn, first tile, second tile). Each load runs under the use before it.
  template <class Load, class Use>
  static PPTRAIN_DEVICE void run(int turns, const Load& load, const Use& use) {
    const auto tile = [](int turn, int which) {
      return Tile<size>{shared_memory<Half>()}.from((turn % 2 * 2 + which) * rows);
    };
    load(0, tile(0, 0), tile(0, 1));
    for (int turn = 0; turn < turns; ++turn) {
      if (!ptx::is_turing()) ptx::wait_for_copies();
      __syncthreads();  // this pair has arrived, and nobody still uses the other
      if (turn + 1 < turns) load(turn + 1, tile(turn + 1, 0), tile(turn + 1, 1));
      use(turn, tile(turn, 0), tile(turn, 1));
    }
  }
};

/// The queries of a block that keeps them. Late ones see the most keys, so their blocks start first.
struct QueryBlock {
  PPTRAIN_DEVICE explicit QueryBlock(const AttentionInput& input)
      : head(static_cast<int>(blockIdx.x)),
        first(static_cast<int>(gridDim.y - 1 - blockIdx.y) * resident_rows()),
        warp_first(first + first_row_of_warp()),
        starts{input.first_key(query(0)), input.first_key(query(1))} {}

  PPTRAIN_DEVICE int query(int side) const { return warp_first + Sums<8, false>::row_of(side); }
  PPTRAIN_DEVICE bool sees(int side, int key) const { return key >= starts[side] && key <= query(side); }

  /// Calls `use(first key, keys, values)` for each tile in which the warp's queries see a key.
  template <class Stream, class Use>
  PPTRAIN_DEVICE void stream_keys(const AttentionInput& input, const Use& use) const {
    constexpr int rows = Stream::rows;
    const int first_key = input.first_key(first) / rows * rows;
    const int warp_start = input.first_key(warp_first);
    const int key_head = input.query_heads + head / input.group();
    Stream::run((first + resident_rows() - first_key) / rows,
                [&](int turn, const auto& keys, const auto& values) {
                  keys.start_loading(input.qkv, first_key + turn * rows, rows, key_head, input.head_size);
                  values.start_loading(input.qkv, first_key + turn * rows, rows, key_head + input.key_heads,
                                       input.head_size);
                },
                [&](int turn, const auto& keys, const auto& values) {
                  const int key = first_key + turn * rows;
                  if (key < warp_first + warp_rows && key + rows > warp_start) use(key, keys, values);
                });
  }

  int head;
  int first;
  int warp_first;
  int starts[2];
};

/// Calls `visit` with the tile's width and whether the type is fp16, both as constants.
template <class Visitor>
void visit_tile_types(const Attention& attention, const Visitor& visit) {
  const auto with_size = [&](auto is_f16) {
    if (attention.heads.size <= 64) return visit(std::integral_constant<int, 64>(), is_f16);
    if (attention.heads.size <= 128) return visit(std::integral_constant<int, 128>(), is_f16);
    visit(std::integral_constant<int, 256>(), is_f16);
  };
  attention.qkv.type == DType::f16 ? with_size(std::true_type()) : with_size(std::false_type());
}

}  // namespace pptrain::cuda
