#pragma once

#include "pptrain/model/linear.hpp"

namespace pptrain {

/// A token mixer or a feed-forward block, with its norms: one branch off the residual stream. It owns its weights, its
/// saved activations and its cache. The model's setup must outlive it.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  virtual void load(const Loader& loader) const = 0;
  virtual std::vector<const Linear*> linears() const = 0;
  /// What it needs of LinearScratch for other matmuls than those.
  virtual LinearScratchSizes own_scratch_sizes() const { return {}; }
  /// Refuses sizes that the device's kernels do not take.
  virtual void check_runs_on(DeviceKind /*device*/) const {}

  /// How `forward` wants its input to be written, and `backward` too if the block is recomputed.
  virtual MatmulInput forward_input(const Pass& pass, const Tensor& input) const = 0;
  /// sum = residual + block(input)
  virtual void forward(const Pass& pass, const Tensor& input, const Tensor& residual, const MatmulInput& sum) const = 0;
  /// How `backward` wants the sum's gradient to be written.
  virtual MatmulInput gradient_input(const Pass& pass, const Tensor& gradient) const = 0;
  /// Adds the gradient of `input` to `input_gradient`, which may be the memory of `sum_gradient`. It first recomputes
  /// what it has not saved, except that the layer runs a recomputed mixer's `forward` again, since it needs that sum.
  virtual void backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                        const MatmulInput& input_gradient) const = 0;

  virtual BlockCost cost(const CostBasis& basis) const = 0;
};

/// Without `needs_input_gradient`, its backward pass adds only the adapter's gradients.
std::unique_ptr<Block> make_block(LayerPlacement& place, const AttentionSpec& spec, bool needs_input_gradient);
std::unique_ptr<Block> make_block(LayerPlacement& place, const DeltaRuleSpec& spec, bool needs_input_gradient);
std::unique_ptr<Block> make_block(LayerPlacement& place, const MlpSpec& spec);
std::unique_ptr<Block> make_block(LayerPlacement& place, const ExpertsSpec& spec);

}  // namespace pptrain
