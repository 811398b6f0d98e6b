#pragma once

// The parts that the attention kernels share. They follow FlashAttention-2: a block keeps up to 128 tokens of one head,
// 16 for each warp, and streams the other side past them through shared memory.
//
// Tiles lie on the micro-batch's own grid, across the borders of sequences, and a mask keeps the sequences apart.
// So short sequences fill tiles as well as long ones, and no row needs a bounds check. Tiles are 64, 128 or 256 wide,
// and narrower heads are filled up with zeros.

#include "pptrain/backend/operations.hpp"
#include "reductions.cuh"
#include "tiles.cuh"

namespace pptrain::cuda {

constexpr int most_resident_rows = 128;
constexpr int most_attention_threads = most_resident_rows / warp_rows * warp_size;

PPTRAIN_DEVICE int resident_rows() { return static_cast<int>(blockDim.x) / warp_size * warp_rows; }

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
      await_tiles();  // this pair has arrived, and nobody still uses the other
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

  PPTRAIN_DEVICE int query(int side) const { return warp_first + Accumulator<8, false>::row_of(side); }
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
