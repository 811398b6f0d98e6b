#pragma once

#include "pptrain/backend/layout.hpp"
#include "pptrain/model/decoder_layer.hpp"
#include "pptrain/model/head.hpp"

namespace pptrain {

struct Arenas {
  Arena device;
  Arena host;  ///< pinned
};

/// What one micro-batch holds in a range from its forward to its backward pass.
struct Slot {
  explicit Slot(const Placement& place);

  Tensor positions;
  Tensor rope_rows;
  Tensor token_keys;
  std::vector<Tensor> inputs;  ///< of each layer; in host memory where it is offloaded. The first is a mailbox.
  std::vector<Activations> activations;  ///< of each layer; what it does not retain is shared
};

struct RangeMemory {
  int index = 0;  ///< in Layout::ranges
  std::vector<DecoderLayer> layers;
  std::vector<Slot> slots;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Tensor> gradients;
};

Placement placement_for(const ModelSetup& model, const Layout& layout, const MemoryOptions& memory_options,
                        Arenas& arenas);
Tensor take_hidden_state(const Placement& place);
/// [1, 2] f64: the loss, and the gradient's squares.
Tensor take_totals(const Placement& place);

/// Every tensor of a stage. Building it touches no device, so the planner builds it too, to count its bytes.
struct StageMemory {
  /// Offloaded layers take their inputs from these in turn, so that one is copied while the other is in work.
  static constexpr int transit_count = 2;

  StageMemory(const Placement& place, const Layout& layout, int stage);

  AdapterStore adapters;
  Scratch scratch;
  Tensor totals;
  std::vector<RangeMemory> ranges;
  std::vector<Tensor> transit;
  std::optional<Head> head;

 private:
  void take_range(const Placement& place, const Layout& layout, int index);
  Activations take_activations(const Placement& place, RecomputePolicy recompute);

  std::optional<CheapActivations> shared_cheap_;
  std::optional<Activations> recomputed_;
};

Arenas count_stage_memory(const ModelSetup& model, const Layout& layout, int stage);

}  // namespace pptrain
