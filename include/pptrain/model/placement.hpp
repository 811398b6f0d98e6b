#pragma once

// Where the model's tensors go. Against arenas that only count, the same code sizes a job.

#include <deque>

#include "pptrain/backend/arena.hpp"
#include "pptrain/backend/layout.hpp"
#include "pptrain/model/model_setup.hpp"

namespace pptrain {

struct Placement {
  const ModelSetup& model;
  Arena& arena;
  Arena& host_arena;  ///< pinned
  DType precision;
  bool int8_matmul;
  bool int8_head;
  int64_t tokens;  ///< a micro-batch's capacity
  int64_t mlp_tokens;
  CacheSize cache;

  int64_t positions() const { return std::max(tokens, cache.tokens); }
  Placement in(Arena& other) const {
    return {model, other, host_arena, precision, int8_matmul, int8_head, tokens, mlp_tokens, cache};
  }
  /// What passes from one layer to the next.
  Tensor take_stream() const { return arena.take(Purpose::activations, precision, tokens, model.spec.stream_width()); }
};

/// Memory that the layers of a stage use in turn. Each layer gets a copy, and so starts at each region's beginning.
struct SharedRegions {
  Arena activations;  ///< of a layer that does not keep them
  Arena scratch;
  std::optional<Arena> matrices{};  ///< of a layer whose frozen matrices are streamed
};

/// An activation that the backward pass needs: a buffer for each micro-batch in flight, or a shared one if it is
/// recomputed.
struct SavedTensor {
  std::vector<Tensor> by_slot{Tensor{}};

  const Tensor& whole(int slot) const { return by_slot[slot % by_slot.size()]; }
  bool empty() const { return by_slot[0].empty(); }
};

/// The placement of one layer.
class LayerPlacement : public Placement {
 public:
  LayerPlacement(const Placement& stage, int layer_index, RecomputePolicy layer_policy, int slots,
                 const SharedRegions& shared)
      : Placement(stage), layer(layer_index), policy(layer_policy), slots_(slots), shared_(shared) {}

  const TensorSpec& tensor(std::string_view part, std::string_view ending = "weight") const {
    return model.spec.tensors.at(tensor_names::of(layer, part, ending));
  }
  SavedTensor save(int64_t rows, int64_t columns) { return save(precision, rows, columns); }
  SavedTensor save(DType type, int64_t rows, int64_t columns);
  /// For what must not be recomputed, whatever the policy.
  SavedTensor always_save(DType type, int64_t rows, int64_t columns);
  /// For one block's buffers that do not outlive its forward or its backward pass.
  Arena& block_scratch() { return block_scratches_.emplace_back(shared_.scratch); }
  Arena& matrix_arena() { return shared_.matrices ? *shared_.matrices : arena; }

  int64_t shared_activation_bytes() const { return shared_.activations.used(); }
  int64_t always_saved_bytes() const { return always_saved_bytes_; }
  int64_t scratch_bytes() const;

  int layer;
  RecomputePolicy policy;

 private:
  SavedTensor take_for_each_slot(DType type, int64_t rows, int64_t columns);

  int slots_;
  int64_t always_saved_bytes_ = 0;
  SharedRegions shared_;
  std::deque<Arena> block_scratches_;
};

}  // namespace pptrain
