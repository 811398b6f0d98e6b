#pragma once

#include "expert_linear.hpp"
#include "pptrain/model/norm.hpp"
#include "router_weights.hpp"

namespace pptrain {

/// A block's input norm, its router and the experts that it chooses among. It takes one slice of tokens at a time, and
/// has its buffers in the block's scratch, so no other block may run between two calls that belong together.
class RoutedExperts {
 public:
  RoutedExperts(LayerPlacement& place, const ExpertsSpec& spec);

  void load(const Loader& loader) const;
  LinearScratchSizes scratch_sizes() const;

  /// sum = residual + the experts' weighted results + `gated_shared` times its gate. Both others may be empty.
  void forward(const Pass& pass, const Tensor& input, Choices choices, const Tensor& residual,
               const Tensor& gated_shared, const Tensor& sum) const;
  /// In place of `forward`, where only `backward` needs it.
  void recompute(const Pass& pass, const Tensor& input) const;
  /// The same, if the saved activations are still those of the forward pass.
  void restore(const Pass& pass, const Tensor& input) const;
  /// Follows one of those three. It replaces `gated_shared` by its gradient. Last of all it adds to `input_gradient`,
  /// which may be the memory of `sum_gradient`.
  void backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient, const Tensor& gated_shared,
                const MatmulInput& input_gradient) const;

  /// Its backward pass is that after `restore`, and `recompute` has what the call of that name takes longer.
  BlockCost cost(const CostBasis& basis) const;

 private:
  ExpertPass slice_of(const Pass& pass) const;
  GatedResult with_gate(const Pass& pass, const Tensor& shared) const;
  /// Up to the input of the down matmul.
  void to_gated(const ExpertPass& slice, const Tensor& input, Choices choices, const ExpertInput& gated) const;
  void apply_gate(const ExpertPass& slice, const ExpertInput& gated) const;
  void through_router(const ExpertPass& slice, const Tensor& sum_gradient, const Tensor& gated_shared) const;

  Tensor normalized_in(const Pass& pass) const { return normalized_.top(pass.rows()); }
  Tensor router_input_in(const Pass& pass) const {
    return (router_norm_ ? router_input_ : normalized_).top(pass.rows());
  }
  Tensor logits_in(const Pass& pass) const { return pass[logits_].column_range(0, experts_); }
  Tensor gate_up_in(const ExpertPass& slice) const {
    return slice.view(gate_up_values_.whole(slice.pass.slot), gate_up_.outputs());
  }
  Tensor gated_in(const ExpertPass& slice) const { return gated_.top(slice.routing.rows()); }

  int64_t experts_;
  int64_t chosen_;
  NormWeights norm_;
  std::optional<NormWeights> router_norm_;
  RouterWeights router_;
  ExpertLinear gate_up_;
  ExpertLinear down_;
  ExpertGate gate_;

  SavedTensor choices_;         ///< [tokens, chosen] i32, of the whole micro-batch
  SavedTensor logits_;          ///< [slice's tokens, the router's width] f32
  SavedTensor routing_;         ///< the rest of a Routing
  SavedTensor gate_up_values_;  ///< [rows, 2 * width]; its gradient replaces it

  // Scratch. The first four serve for their gradients too.
  Tensor normalized_;        ///< [slice's tokens, hidden]
  Tensor router_input_;      ///< the same, if the router has a norm of its own
  Tensor gated_;             ///< [rows, width]
  Tensor results_;           ///< [rows, hidden]
  Tensor weight_gradients_;  ///< [1, rows] f32
  Tensor logit_gradients_;
  ExpertScratch scratch_;
};

}  // namespace pptrain
