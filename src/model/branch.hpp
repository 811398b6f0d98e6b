#pragma once

// The two ends that blocks have in common.

#include "pptrain/model/linear.hpp"
#include "pptrain/model/norm.hpp"

namespace pptrain {

/// A block's input norm, and the linear layer after it.
class BranchStart {
 public:
  BranchStart(LayerPlacement& place, const NormSpec& norm, const LinearSpec& linear, int64_t rows);

  const Linear& linear() const { return linear_; }
  void load(const Loader& loader) const;

  Epilogue forward(const Pass& pass, const Tensor& input, const Tensor& result) const;
  /// Under RecomputePolicy::cheap.
  void normalize_again(const Pass& pass, const Tensor& input) const;
  void add_adapter_gradients(const Pass& pass, const Tensor& result_gradient) const;
  /// `result_gradient` must be written as the linear layer wants it.
  void backward(const Pass& pass, const Tensor& input, const Tensor& result_gradient,
                const QuantizedInput& input_gradient) const;
  BlockCost cost(const CostBasis& basis) const;

 private:
  NormWeights norm_;
  Linear linear_;
  SavedTensor normalized_;  ///< [tokens, hidden]
};

/// A block's last linear layer, its output norm if it has one, and the sum with the residual stream.
class BranchEnd {
 public:
  BranchEnd(LayerPlacement& place, const LinearSpec& linear, const std::optional<NormSpec>& norm, int64_t rows);

  const Linear& linear() const { return linear_; }
  void load(const Loader& loader) const;

  /// `input` must be written as the linear layer wants it.
  void forward(const Pass& pass, const Tensor& input, const Tensor& scratch, const Tensor& residual,
               const Tensor& sum) const;
  /// How `recompute` wants its input. Only a norm needs the linear layer's result, so without one no matmul runs.
  QuantizedInput recompute_input(const Pass& pass, const Tensor& input) const;
  void recompute(const Pass& pass, const Tensor& input) const;
  QuantizedInput gradient_input(const Pass& pass, const Tensor& sum_gradient) const;
  Epilogue backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                    const Tensor& input_gradient) const;
  BlockCost cost(const CostBasis& basis) const;

 private:
  Linear linear_;
  std::optional<NormWeights> norm_;
  SavedTensor before_norm_;  ///< [tokens, hidden]
};

}  // namespace pptrain
