#pragma once

#include "pptrain/backend/layout.hpp"
#include "pptrain/model/activations.hpp"

namespace pptrain {

/// One layer of any family. The model's spec must outlive it.
class DecoderLayer {
 public:
  DecoderLayer(const Placement& place, AdapterStore& store, int index);

  int index() const { return index_; }
  void load(const Loader& loader) const;
  std::array<const Linear*, 4> linears() const { return {&qkv_, &output_, &gate_up_, &down_}; }

  void forward(const Pass& pass, const Tensor& input, const Activations& saved, RecomputePolicy recompute,
               const Tensor& output) const;
  /// How `backward` wants its output's gradient to be written.
  QuantizedInput gradient_operand(const Pass& pass, const Tensor& gradient) const;
  /// Turns `gradient` from the output's into the input's, which it writes as the layer below wants it. It first makes
  /// again what `saved` did not retain. The first adapted layer leaves out what only the input's gradient would need.
  void backward(const Pass& pass, const Tensor& input, const Activations& saved, RecomputePolicy recompute,
                const QuantizedInput& gradient) const;

 private:
  struct MlpSlice;
  std::vector<MlpSlice> mlp_slices(const Pass& pass, const Tensor& input, const Activations& saved) const;

  void attention_forward(const Pass& pass, const Tensor& input, const Activations& saved) const;
  void attention_backward(const Pass& pass, const Activations& saved, const Tensor& gradient) const;
  void qkv_backward(const Pass& pass, const Tensor& input, const Activations& saved,
                    const QuantizedInput& gradient) const;
  void mlp_to_gate(const MlpSlice& slice, bool for_backward, const QuantizedInput& gated) const;
  void mlp_again(const MlpSlice& slice, RecomputePolicy recompute) const;
  void mlp_backward(const MlpSlice& slice, const Tensor& gradient) const;

  void attend(const Pass& pass, const Activations& saved) const;
  Attention attention(const Pass& pass, const Activations& saved) const;
  Rope rope(const Pass& pass) const;
  /// A row for each head.
  Tensor by_head(const Tensor& qkv) const { return qkv.reshaped(qkv.count() / spec_->heads.size, spec_->heads.size); }

  const ModelSpec* spec_;
  int index_;
  bool needs_input_gradient_;
  Tensor cache_;  ///< for sampling, [positions, keys and values]
  Norm attention_norm_;
  Norm mlp_norm_;
  Norm attention_post_norm_;  ///< these three may have no weights
  Norm mlp_post_norm_;
  Norm head_norm_;
  Linear qkv_;
  Linear output_;
  Linear gate_up_;
  Linear down_;
};

/// Of the hidden state. One that is not `present` has no weights.
Norm take_norm(const Placement& place, bool present = true);

}  // namespace pptrain
