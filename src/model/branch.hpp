#pragma once

// The two ends that blocks have in common.

#include "pptrain/model/linear.hpp"
#include "pptrain/model/norm.hpp"

namespace pptrain {

/// Whether more than the linear layer reads a block's normalized input.
enum class NormReaders : uint8_t { one, several };

/// The gradient of another reader's result, which is the normalized input times these weights, transposed.
struct OtherReader {
  Tensor gradient{};
  Tensor weights{};
};

/// A block's input norm, and the linear layer after it. The normalized values are never saved. Where it can, the norm
/// is folded into the matmul.
class BranchStart {
 public:
  BranchStart(LayerPlacement& place, const NormSpec& norm, const LinearSpec& linear, int64_t rows,
              NormReaders readers = NormReaders::one);

  const Linear& linear() const { return linear_; }
  void load(const Loader& loader) const;

  /// How `forward` wants its input to be written.
  MatmulInput forward_input(const Pass& pass, const Tensor& input) const;
  Epilogue forward(const Pass& pass, const Tensor& input, const Tensor& result) const;
  /// With several readers, `forward` leaves the normalized input here, until another block runs.
  Tensor normalized_in(const Pass& pass) const { return pass.view(pass.scratch.normalized, linear_.inputs()); }
  /// How `backward` wants the result's gradient to be written. `result` is the forward result, or empty if that is
  /// gone.
  MatmulInput gradient_input(const Pass& pass, const Tensor& gradient, const Tensor& result) const;
  void add_adapter_gradients(const Pass& pass, const Tensor& input, const Tensor& result_gradient) const;
  /// Adds to `input_gradient`.
  void backward(const Pass& pass, const Tensor& input, const MatmulInput& result_gradient,
                const MatmulInput& input_gradient, const OtherReader& other = {}) const;
  BlockCost cost(const CostBasis& basis) const;

 private:
  bool folds(const Pass& pass) const {
    return !inverse_rms_.empty() && !pass.calibration && linear_.runs_in_int8(pass, Direction::forward);
  }
  Tensor inverse_rms_in(const Pass& pass) const { return inverse_rms_.whole(pass.slot).column_range(0, pass.rows()); }
  /// For A's gradient, so it does nothing without an adapter.
  Tensor normalize_again(const Pass& pass, const Tensor& input) const;

  NormWeights norm_;
  Linear linear_;
  bool has_bias_;
  SavedTensor inverse_rms_;  ///< [1, tokens], if the norm can be folded
};

/// A block's last linear layer, its output norm if it has one, and the sum with the residual stream.
class BranchEnd {
 public:
  BranchEnd(LayerPlacement& place, const LinearSpec& linear, const std::optional<NormSpec>& norm, int64_t rows);

  const Linear& linear() const { return linear_; }
  void load(const Loader& loader) const;

  /// `input` must be written as the linear layer wants it.
  void forward(const Pass& pass, const MatmulInput& input, const Tensor& scratch, const Tensor& residual,
               const MatmulInput& sum) const;
  /// How `recompute` wants its input. Only a norm needs the linear layer's result, so without one no matmul runs.
  MatmulInput recompute_input(const Pass& pass, const Tensor& input) const;
  void recompute(const Pass& pass, const MatmulInput& input) const;
  MatmulInput gradient_input(const Pass& pass, const Tensor& sum_gradient) const;
  /// As Linear::backward.
  Epilogue backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                    const Tensor& input_gradient) const;
  BlockCost cost(const CostBasis& basis) const;

 private:
  Linear linear_;
  std::optional<NormWeights> norm_;
  SavedTensor before_norm_;  ///< [tokens, hidden]
};

}  // namespace pptrain
