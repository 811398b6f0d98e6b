#pragma once

// How a kernel reads an Epilogue. A warp takes a tile of 16 rows and 32 columns, and adds LoRA's deltas on the
// tensor cores, so that they never pass through memory. The columns are dealt out to the four MMAs of a tile so
// that each thread ends up with one whole vector in each of two rows.

#include "pptrain/backend/frozen_matmul.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {

/// A matrix with a warp for each tile.
class WarpTiles {
 public:
  static constexpr int rows = 16;
  static constexpr int width = 4 * vector_size;

  WarpTiles(int64_t row_count, int64_t columns)
      : row_count_(static_cast<int>(row_count)), columns_(static_cast<int>(columns)) {
    expect(row_count % rows == 0 && columns % vector_size == 0, "whole tiles");
  }
  explicit WarpTiles(const Tensor& tensor) : WarpTiles(tensor.rows, tensor.columns) {}

  LaunchShape shape(const char* name, cudaStream_t stream) const {
    return {name, stream, dim3(row_count_ / rows, divide_up(columns_, int64_t{warps} * width)), warps * warp_size};
  }

  PPTRAIN_DEVICE int columns() const { return columns_; }
  static PPTRAIN_DEVICE int first_column() { return (static_cast<int>(blockIdx.y) * warps + warp()) * width; }
  /// Of the calling thread's vectors.
  static PPTRAIN_DEVICE int row(int side) { return static_cast<int>(blockIdx.x) * rows + lane() / 4 + 8 * side; }
  static PPTRAIN_DEVICE int column() { return first_column() + lane() % 4 * vector_size; }
  PPTRAIN_DEVICE bool exists() const { return column() < columns_; }

 private:
  static constexpr int warps = 8;

  int row_count_;
  int columns_;
};

/// A thread's part of a tile.
struct TwoVectors {
  Vector sides[2];
};

class EpilogueReader {
 public:
  EpilogueReader(const Epilogue& epilogue)
      : values_(epilogue.accumulators.empty() ? epilogue.values : Tensor{}),
        accumulators_(epilogue.accumulators),
        row_absmax_(epilogue.row_absmax),
        column_absmax_(epilogue.column_absmax),
        bias_(epilogue.bias),
        token_keys_(epilogue.token_keys),
        unit_(epilogue.unit),
        delta_scale_(epilogue.delta_scale) {
    expect(epilogue.deltas.size() <= most_deltas, "few deltas");
    for (size_t i = 0; i < epilogue.deltas.size(); ++i) {
      const LoraDelta& delta = epilogue.deltas[i];
      const auto first = static_cast<int>(delta.first_column);
      deltas_[i] = {delta.low,
                    delta.factor,
                    first,
                    first + static_cast<int>(delta.factor.rows),
                    static_cast<int>(delta.low.columns),
                    delta.mask};
    }
  }

  /// The whole warp calls it. `place_of` turns the tile's columns into the result's, in order and vector by vector.
  template <class PlaceOf>
  PPTRAIN_DEVICE TwoVectors read(const WarpTiles& tiles, const PlaceOf& place_of) const {
    TwoVectors result{};
    const int first = WarpTiles::first_column();
    if (first >= tiles.columns()) return result;
    const int column = place_of(WarpTiles::column());
    if (tiles.exists()) result = {{frozen_part(WarpTiles::row(0), column), frozen_part(WarpTiles::row(1), column)}};
    // What this lane supplies to the MMAs is not what it gets from them.
    const int supplied = place_of(first + lane() / 8 * vector_size);
    const int lowest = place_of(first);
    const int highest = place_of(first + WarpTiles::width - vector_size);
#pragma unroll
    for (const Delta& delta : deltas_) {
      if (highest >= delta.first_column && lowest < delta.end_column) add_delta(delta, supplied, column, result);
    }
    return result;
  }

  PPTRAIN_DEVICE TwoVectors read(const WarpTiles& tiles, int offset = 0) const {
    return read(tiles, [&](int column) { return column + offset; });
  }

 private:
  struct Delta {
    Rows<const Half> low;
    Rows<const Half> factor;
    int first_column = 0;
    int end_column = 0;
    int rank = 0;
    DropoutMask mask;
  };

  PPTRAIN_DEVICE Vector frozen_part(int row, int column) const {
    const Vector scaled = accumulators_.data ? load(accumulators_[row] + column) * load(column_absmax_[0] + column) *
                                                   (unit_ * row_absmax_[0][row])
                                             : load(values_[row] + column);
    return bias_.data ? scaled + load(bias_[0] + column) : scaled;
  }

  PPTRAIN_DEVICE void add_delta(const Delta& delta, int supplied, int column, TwoVectors& result) const {
    const bool supplies = supplied >= delta.first_column && supplied < delta.end_column;
    float accumulators[4][4] = {};
    for (int first_rank = 0; first_rank < delta.rank; first_rank += 16) {
      // The order of a sum's terms is free, so a lane takes four neighbouring ranks from both factors.
      const int rank = first_rank + lane() % 4 * 4;
      const auto four = [&](const Rows<const Half>& matrix, int row, bool exists) {
        return exists && rank < delta.rank ? *reinterpret_cast<const uint2*>(&matrix[row][rank]) : uint2{};
      };
      const uint2 upper = four(delta.low, WarpTiles::row(0), true);
      const uint2 lower = four(delta.low, WarpTiles::row(1), true);
      const uint32_t a[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const uint2 b = four(delta.factor, supplied - delta.first_column + 2 * part + lane() / 4 % 2, supplies);
        delta.low.is_f16 ? mma<true>(accumulators[part], a, b.x, b.y) : mma<false>(accumulators[part], a, b.x, b.y);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Vector added = make_vector([&](int i) { return accumulators[i / 2][2 * side + i % 2] * delta_scale_; });
      if (delta.mask.probability > 0)
        added = added * mask_factors(delta.mask, token_keys_[0][WarpTiles::row(side)], column);
      result.sides[side] = result.sides[side] + added;
    }
  }

  Rows<const Half> values_;
  Rows<const int32_t> accumulators_;
  Rows<const float> row_absmax_;
  Rows<const float> column_absmax_;
  Rows<const float> bias_;
  Rows<const uint32_t> token_keys_;
  float unit_;
  float delta_scale_;
  Delta deltas_[most_deltas];
};

/// Calls `body(row, side)` for each of the calling thread's vectors.
template <class Body>
PPTRAIN_DEVICE void for_my_rows(const WarpTiles& tiles, const Body& body) {
  if (!tiles.exists()) return;
  body(WarpTiles::row(0), 0);
  body(WarpTiles::row(1), 1);
}

}  // namespace pptrain::cuda
