#pragma once

// How a kernel reads a Pending. A warp takes a patch of 16 rows and 32 columns, and adds the adapters' terms on the
// tensor cores, so that they never pass through memory. The columns are dealt out to the four products of a patch so
// that each thread ends up with one whole vector in each of two rows.

#include "pptrain/core/frozen_product.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {

/// A matrix with a warp for each patch.
class Patches {
 public:
  static constexpr int rows = 16;
  static constexpr int width = 4 * vector_size;

  Patches(int64_t row_count, int64_t columns)
      : row_count_(static_cast<int>(row_count)), columns_(static_cast<int>(columns)) {
    expect(row_count % rows == 0 && columns % vector_size == 0, "whole patches");
  }
  explicit Patches(const Tensor& tensor) : Patches(tensor.rows, tensor.columns) {}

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

/// A thread's part of a patch.
struct TwoVectors {
  Vector sides[2];
};

class PendingRows {
 public:
  PendingRows(const Pending& pending)
      : values_(pending.sums.empty() ? pending.values : Tensor{}),
        sums_(pending.sums),
        row_largest_(pending.row_largest),
        column_largest_(pending.column_largest),
        bias_(pending.bias),
        token_keys_(pending.token_keys),
        unit_(pending.unit),
        term_scale_(pending.term_scale) {
    expect(pending.terms.size() <= most_terms, "few terms");
    for (size_t i = 0; i < pending.terms.size(); ++i) {
      const LowRankTerm& term = pending.terms[i];
      const auto first = static_cast<int>(term.first_column);
      terms_[i] = {
          term.low, term.factor, first, first + static_cast<int>(term.factor.rows), static_cast<int>(term.low.columns),
          term.mask};
    }
  }

  /// The whole warp calls it. `place_of` turns the patch's columns into the result's, in order and vector by vector.
  template <class PlaceOf>
  PPTRAIN_DEVICE TwoVectors read(const Patches& patches, const PlaceOf& place_of) const {
    TwoVectors result{};
    const int first = Patches::first_column();
    if (first >= patches.columns()) return result;
    const int column = place_of(Patches::column());
    if (patches.exists()) result = {{frozen_part(Patches::row(0), column), frozen_part(Patches::row(1), column)}};
    // What this lane supplies to the products is not what it gets from them.
    const int supplied = place_of(first + lane() / 8 * vector_size);
    const int lowest = place_of(first);
    const int highest = place_of(first + Patches::width - vector_size);
#pragma unroll
    for (const Term& term : terms_) {
      if (highest >= term.first_column && lowest < term.end_column) add_term(term, supplied, column, result);
    }
    return result;
  }

  PPTRAIN_DEVICE TwoVectors read(const Patches& patches, int offset = 0) const {
    return read(patches, [&](int column) { return column + offset; });
  }

 private:
  struct Term {
    Rows<const Half> low;
    Rows<const Half> factor;
    int first_column = 0;
    int end_column = 0;
    int rank = 0;
    DropoutMask mask;
  };

  PPTRAIN_DEVICE Vector frozen_part(int row, int column) const {
    const Vector product =
        sums_.data ? load(sums_[row] + column) * load(column_largest_[0] + column) * (unit_ * row_largest_[0][row])
                   : load(values_[row] + column);
    return bias_.data ? product + load(bias_[0] + column) : product;
  }

  PPTRAIN_DEVICE void add_term(const Term& term, int supplied, int column, TwoVectors& result) const {
    const bool supplies = supplied >= term.first_column && supplied < term.end_column;
    float sums[4][4] = {};
    for (int first_rank = 0; first_rank < term.rank; first_rank += 16) {
      // The order of a sum's terms is free, so a lane takes four neighbouring ranks from both factors.
      const int rank = first_rank + lane() % 4 * 4;
      const auto four = [&](const Rows<const Half>& matrix, int row, bool exists) {
        return exists && rank < term.rank ? *reinterpret_cast<const uint2*>(&matrix[row][rank]) : uint2{};
      };
      const uint2 upper = four(term.low, Patches::row(0), true);
      const uint2 lower = four(term.low, Patches::row(1), true);
      const uint32_t a[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const uint2 b = four(term.factor, supplied - term.first_column + 2 * part + lane() / 4 % 2, supplies);
        term.low.is_f16 ? multiply_add<true>(sums[part], a, b.x, b.y) : multiply_add<false>(sums[part], a, b.x, b.y);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Vector added = make_vector([&](int i) { return sums[i / 2][2 * side + i % 2] * term_scale_; });
      if (term.mask.probability > 0)
        added = added * mask_factors(term.mask, token_keys_[0][Patches::row(side)], column);
      result.sides[side] = result.sides[side] + added;
    }
  }

  Rows<const Half> values_;
  Rows<const int32_t> sums_;
  Rows<const float> row_largest_;
  Rows<const float> column_largest_;
  Rows<const float> bias_;
  Rows<const uint32_t> token_keys_;
  float unit_;
  float term_scale_;
  Term terms_[most_terms];
};

/// Calls `body(row, side)` for each of the calling thread's vectors.
template <class Body>
PPTRAIN_DEVICE void for_my_rows(const Patches& patches, const Body& body) {
  if (!patches.exists()) return;
  body(Patches::row(0), 0);
  body(Patches::row(1), 1);
}

}  // namespace pptrain::cuda
