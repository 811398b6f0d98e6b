#pragma once

#include "pptrain/model/loader.hpp"
#include "pptrain/model/placement.hpp"

namespace pptrain {

/// The head's weights as the int8 codes of both its matmuls. A chunk has too few tokens to pay for requantizing, so
/// they are made once, and stay beside the exact weights.
///
/// A head's rows have a large common part. Softmax does not notice it, so the codes leave it out and are finer for
/// that.
class HeadCodes {
 public:
  /// The vocabulary is padded to a multiple of this.
  static constexpr int64_t row_multiple = largest_hadamard;
  /// The weight kernels index with 32 bits.
  static bool suit(const ModelSpec& model) {
    return round_up(model.vocabulary, row_multiple) * model.hidden <= INT32_MAX;
  }

  HeadCodes(const Placement& place, const Tensor& weights, int64_t chunk_rows);

  void fill(const Loader& loader, const Tensor& weights) const;
  /// Forward, result = input x weights^T; backward, input x weights.
  void matmul(Backend& backend, Direction direction, const Tensor& input, float scale, const Tensor& result) const;
  int64_t slice_columns() const { return accumulators_.columns; }

 private:
  /// Uses the codes' memory, and leaves [1, hidden] f32 in the accumulators.
  Tensor negated_mean_row(const Loader& loader, const Tensor& weights) const;

  std::array<Tensor, 2> codes_;  ///< by direction: [the result's columns, the summed dimension]
  std::array<Tensor, 2> absmax_;
  Tensor block_scales_;  ///< only while the codes are made
  Tensor input_codes_;
  Tensor input_absmax_;
  Tensor accumulators_;  ///< for a slice of the result, which stays in the cache until it is scaled
};

}  // namespace pptrain
