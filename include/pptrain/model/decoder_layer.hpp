#pragma once

#include "pptrain/model/block.hpp"

namespace pptrain {

/// A token mixer and a feed-forward block.
class DecoderLayer {
 public:
  explicit DecoderLayer(LayerPlacement& place);

  int index() const { return index_; }
  RecomputePolicy policy() const { return policy_; }
  /// False before the first adapted layer.
  bool has_backward() const { return has_backward_; }
  void load(const Loader& loader) const;
  std::vector<const Linear*> linears() const;
  LinearScratchSizes scratch_sizes() const;
  void check_runs_on(DeviceKind device) const;

  /// How `forward` wants its input to be written.
  MatmulInput forward_input(const Pass& pass, const Tensor& input) const { return mixer_->forward_input(pass, input); }
  void forward(const Pass& pass, const Tensor& input, const MatmulInput& output) const;
  /// How `backward` wants its output's gradient to be written.
  MatmulInput gradient_input(const Pass& pass, const Tensor& gradient) const;
  /// Turns `gradient` from the output's into the input's, which it writes as the layer below wants it.
  void backward(const Pass& pass, const Tensor& input, const MatmulInput& gradient) const;

  BlockCost cost(const CostBasis& basis) const;

 private:
  /// Leaves the feed-forward block's input as that wants it.
  void mix(const Pass& pass, const Tensor& input) const;
  void scale_output(const Pass& pass, const MatmulInput& values) const;

  int index_;
  RecomputePolicy policy_;
  bool has_backward_;
  bool parallel_;
  std::unique_ptr<Block> mixer_;
  std::unique_ptr<Block> feed_forward_;
  SavedTensor after_mixer_;  ///< the residual stream between the two blocks
  const TensorSpec* output_scale_tensor_ = nullptr;
  Tensor output_scales_;  ///< [1, stream width] f32, all the same
};

/// What a layer needs of the memory that layers can share, for one micro-batch.
struct LayerNeeds {
  int64_t activation_bytes = 0;  ///< that it saves
  int64_t scratch_bytes = 0;
  int64_t matrix_bytes = 0;  ///< the part of its weights that can be streamed
  LinearScratchSizes linear{};

  void cover(const LayerNeeds& other);
};

/// A layer that is built against counters, to be asked for its size and its cost.
struct CountedLayer {
  DecoderLayer layer;
  int64_t weight_bytes;        ///< with its cache
  int64_t always_saved_bytes;  ///< for each micro-batch in flight
  LayerNeeds needs;
};
CountedLayer count_layer(const Placement& place, int index);
/// The most that any of the model's layers needs.
LayerNeeds largest_needs(const Placement& place);

}  // namespace pptrain
