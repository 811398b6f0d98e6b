#pragma once

// How the experts' kernels find their rows.

#include "experts.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

/// Some rows of one expert.
struct alignas(uint4) RowTile {
  int expert;
  int first;
  int rows;  ///< may be 0

  /// Where an expert's tiles start in Routing::tiles. That leaves gaps, but needs no sum over the experts before it.
  static PPTRAIN_DEVICE int first_place(int expert, int first_row) { return first_row / Routing::tile_rows + expert; }
};

/// A Routing as a kernel sees it.
struct RoutingLists {
  RoutingLists(const Routing& routing)
      : tiles(reinterpret_cast<RowTile*>(Rows<int32_t>(routing.tiles).data)),
        choices(routing.choices),
        choice_weights(routing.choice_weights),
        choice_rows(routing.choice_rows),
        row_tokens(Rows<int32_t>(routing.row_tokens).data),
        row_experts(Rows<int32_t>(routing.row_experts).data),
        row_weights(Rows<float>(routing.row_weights).data),
        first_rows(Rows<int32_t>(routing.first_rows).data),
        tokens(static_cast<int>(routing.tokens())),
        chosen(static_cast<int>(routing.choices.columns)),
        experts(static_cast<int>(routing.experts())) {}

  PPTRAIN_DEVICE int rows() const { return tokens * chosen; }
  /// The row of an input that belongs to `row`.
  PPTRAIN_DEVICE int source_of(int row, RowPer row_per) const {
    return row_per == RowPer::token ? row_tokens[row] : row;
  }

  RowTile* tiles;
  Rows<int32_t> choices;
  Rows<float> choice_weights;
  Rows<int32_t> choice_rows;
  int32_t* row_tokens;
  int32_t* row_experts;
  float* row_weights;
  int32_t* first_rows;
  int tokens;
  int chosen;
  int experts;
};

/// For kernels with a warp for each row.
struct RowWarps {
  static constexpr int per_block = 4;

  static LaunchShape shape(const char* name, cudaStream_t stream, int64_t rows) {
    return {name, stream, static_cast<unsigned>(divide_up(rows, per_block)), per_block * warp_size};
  }
  static PPTRAIN_DEVICE int row() { return static_cast<int>(blockIdx.x) * per_block + warp(); }
  /// Calls `body` with the first column of each of the lane's vectors.
  template <class Body>
  static PPTRAIN_DEVICE void for_columns(int columns, const Body& body) {
    for (int column = lane() * vector_size; column < columns; column += warp_size * vector_size) body(column);
  }
};

PPTRAIN_DEVICE float logistic(float x) { return __fdividef(1.0F, 1.0F + exponential(-x)); }

}  // namespace pptrain::cuda
