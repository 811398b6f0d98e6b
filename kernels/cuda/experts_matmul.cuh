#pragma once

// What the grouped GEMMs share. A block of four warps computes 128 columns of a row tile. The weights are the MMA's
// left operand and the rows its eight columns, so a short tile takes fewer MMAs.

#include "experts_rows.cuh"

namespace pptrain::cuda {

constexpr int grouped_threads = 4 * warp_size;
constexpr int grouped_width = 128;

/// A GroupedMatmul as a kernel sees it, but for its weights.
struct GroupedJob {
  /// Blocks sweep the columns in bands of this many row tiles, which then share their weights through L2.
  static constexpr unsigned band = 8;

  /// `rows` are the input's values or its codes.
  GroupedJob(const GroupedMatmul& matmul, const Tensor& rows)
      : routing(matmul.routing),
        input(static_cast<const uint4*>(kernel_address(rows))),
        input_stride(static_cast<unsigned>(rows.stride * size_of(rows.type) / sizeof(uint4))),
        row_per(matmul.input.row_per),
        first_expert(static_cast<int>(matmul.first_expert)),
        experts(static_cast<int>(matmul.weights.experts)),
        columns(static_cast<int>(matmul.result.columns)),
        depth(static_cast<int>(rows.columns)),
        low(matmul.delta.low),
        factor(matmul.delta.factor),
        rank(static_cast<int>(matmul.delta.low.columns)),
        result(matmul.result) {
    expect(rows.rows * input_stride <= UINT32_MAX, "an input that 32 bits can index");
  }

  /// It has blocks for the most tiles that the experts can have; a token chooses none of them twice.
  LaunchShape shape(const char* name, cudaStream_t stream, size_t shared_bytes) const {
    const int64_t most_rows = int64_t{routing.tokens} * std::min(routing.chosen, experts);
    const int64_t most_tiles = divide_up(most_rows, Routing::tile_rows) + experts;
    return {name, stream, dim3(band * divide_up(columns, grouped_width), divide_up(most_tiles, band)), grouped_threads,
            shared_bytes};
  }

  PPTRAIN_DEVICE RowTile my_tile() const {
    const auto first_place = [&](int expert) { return RowTile::first_place(expert, routing.first_rows[expert]); };
    const int place = first_place(first_expert) + static_cast<int>(blockIdx.y * band + blockIdx.x % band);
    return place < first_place(first_expert + experts) ? routing.tiles[place] : RowTile{};
  }
  static PPTRAIN_DEVICE int first_column() { return static_cast<int>(blockIdx.x / band) * grouped_width; }
  /// Past its end, a tile repeats its last row.
  PPTRAIN_DEVICE int source_of(const RowTile& tile, unsigned row) const {
    return routing.source_of(tile.first + Min()(static_cast<int>(row), tile.rows - 1), row_per);
  }

  RoutingLists routing;
  const uint4* input;
  unsigned input_stride;
  RowPer row_per;
  int first_expert;
  int experts;
  int columns;
  int depth;
  Rows<const Half> low;
  Rows<const Half> factor;
  int rank;
  Rows<Half> result;
};

/// Calls `body` with the tile's rows, rounded up to a multiple of 32, as a constant.
template <class Body>
PPTRAIN_DEVICE void with_height(const RowTile& tile, const Body& body) {
  static_assert(Routing::tile_rows == 128);
  if (tile.rows > 96) {
    body(std::integral_constant<int, 128>());
  } else if (tile.rows > 64) {
    body(std::integral_constant<int, 96>());
  } else if (tile.rows > 32) {
    body(std::integral_constant<int, 64>());
  } else if (tile.rows > 0) {
    body(std::integral_constant<int, 32>());
  }
}

/// A warp's part of the result: `runs` of 8 rows, in pairs that start `pitch` rows apart, by `groups` of 32 columns.
/// Lane 4 g + t has a run's rows 2 t and 2 t + 1, and a group's columns 4 g to 4 g + 3, which are the rows g and g + 8
/// of two MMAs.
template <int runs, int pitch, int groups>
struct WarpResult {
  /// The MMAs' operands for 16 ranks of the LoRA delta, of which lane 4 g + t takes 4 t to 4 t + 3.
  struct DeltaOperands {
    uint2 factor[groups][4];
    uint2 low[runs];
  };

  PPTRAIN_DEVICE WarpResult(const GroupedJob& whole, const RowTile& row_tile, int warp_row, int warp_column)
      : job(whole),
        tile(row_tile),
        first_row(warp_row),
        column(GroupedJob::first_column() + warp_column + lane() / 4 * 4) {}

  PPTRAIN_DEVICE int first_row_of(int run) const { return first_row + run / 2 * pitch + run % 2 * 8; }
  /// The first of the lane's two.
  PPTRAIN_DEVICE int my_row(int run) const { return first_row_of(run) + lane() % 4 * 2; }
  /// The first of the lane's four, or past the edge of the last four.
  PPTRAIN_DEVICE int my_column(int group) const { return Min()(column + 32 * group, job.columns - 4); }

  PPTRAIN_DEVICE DeltaOperands load_delta(int first_rank) const {
    DeltaOperands operands{};
    const int rank = first_rank + lane() % 4 * 4;
    if (rank >= job.rank) return operands;
#pragma unroll
    for (int i = 0; i < 4 * groups; ++i) {
      operands.factor[i / 4][i % 4] =
          reinterpret_cast<const uint2&>(job.factor[tile.expert * job.columns + my_column(i / 4) + i % 4][rank]);
    }
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const int row = tile.first + Min()(first_row_of(run) + lane() / 4, tile.rows - 1);
      operands.low[run] = reinterpret_cast<const uint2&>(job.low[row][rank]);
    }
    return operands;
  }

  /// `operands` are those of the first ranks, so that the caller can load them early.
  PPTRAIN_DEVICE void add_delta(DeltaOperands operands) {
#pragma unroll 1
    for (int first_rank = 0; first_rank < job.rank; first_rank += 16) {
#pragma unroll
      for (int m = 0; m < 2 * groups; ++m) {
        const uint2 even = operands.factor[m / 2][m % 2 * 2];
        const uint2 odd = operands.factor[m / 2][m % 2 * 2 + 1];
#pragma unroll
        for (int run = 0; run < runs; ++run)
          ptx::mma<false>(sums[run][m], {even.x, odd.x, even.y, odd.y}, operands.low[run].x, operands.low[run].y);
      }
      if (first_rank + 16 < job.rank) operands = load_delta(first_rank + 16);
    }
  }

  PPTRAIN_DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < 2 * runs; ++i) {
      const int row = my_row(i / 2) + i % 2;
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const auto pair = [&](int m) { return pack(sums[i / 2][m][i % 2], sums[i / 2][m][2 + i % 2], false); };
        ptx::store_if(row < tile.rows && column + 32 * group < job.columns,
                      &job.result[tile.first + row][column + 32 * group], {pair(2 * group), pair(2 * group + 1)});
      }
    }
  }

  const GroupedJob& job;
  const RowTile& tile;
  int first_row;
  int column;
  float sums[runs][2 * groups][4] = {};
};

/// Whether a processor holds two blocks that each take this much shared memory, and the driver's kibibyte.
inline bool holds_two_blocks(const Gpu& gpu, size_t shared_bytes) {
  return 2 * (static_cast<int64_t>(shared_bytes) + kibibyte) <= gpu.shared_bytes_per_processor;
}

}  // namespace pptrain::cuda
