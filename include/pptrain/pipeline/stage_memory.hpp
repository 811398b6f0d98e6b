#pragma once

#include "pptrain/core/layout.hpp"
#include "pptrain/model/decoder_layer.hpp"
#include "pptrain/model/head.hpp"

namespace pptrain {

/// What one micro-batch holds in a range from its forward to its backward pass.
struct Slot {
  Tensor positions;
  Tensor token_keys;
  std::vector<Tensor> inner_inputs;                     ///< of each layer but the first
  std::vector<std::optional<Activations>> activations;  ///< of each layer that keeps them
};

struct RangeMemory {
  int index = 0;  ///< in Layout::ranges
  std::vector<DecoderLayer> layers;
  std::vector<Slot> slots;
  /// Micro-batches take these in turn. Each list has one to spare, which a transfer uses while the others are in work.
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Tensor> gradients;
};

/// Every device tensor of a stage. Building it touches no device, so the planner builds it too, to count its bytes.
struct StageMemory {
  StageMemory(const ModelSetup& model, const Layout& layout, int stage, Arena& arena);

  AdapterStore adapters;
  Scratch scratch;
  std::vector<RangeMemory> ranges;
  std::optional<Activations> recomputed;  ///< shared by the layers that keep nothing
  std::optional<Head> head;
  Tensor totals;  ///< [1, 2] f64: the loss, and the gradient's squares

 private:
  StageMemory(const Placement& place, const Layout& layout, int stage);
};

Arena count_stage_memory(const ModelSetup& model, const Layout& layout, int stage);

}  // namespace pptrain
