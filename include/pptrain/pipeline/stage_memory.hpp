#pragma once

#include "pptrain/model/decoder_layer.hpp"
#include "pptrain/model/head.hpp"
#include "pptrain/model/rope.hpp"
#include "pptrain/pipeline/weight_stream.hpp"

namespace pptrain {

struct Arenas {
  Arena device;
  Arena host;  ///< pinned
};

/// What one micro-batch holds in a range from its forward to its backward pass, besides the layers' saved activations.
struct Slot {
  explicit Slot(const Placement& place);

  Tensor positions;
  Tensor long_rope_rows;
  Tensor token_keys;
  /// Of each layer; in host memory where it is offloaded. The first is empty, since it stays in its receive buffer.
  std::vector<Tensor> inputs;
};

struct RangeMemory {
  int index = 0;  ///< in Layout::ranges
  std::vector<DecoderLayer> layers;
  std::vector<Slot> slots;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Tensor> gradients;
};

/// What every stage has, whichever layers it gets.
struct StageScratch {
  StageScratch(const Placement& place, const LayerNeeds& largest, int64_t dequantized_bytes);

  LinearScratch linear;
  RopeTables rope_tables;
  Arena for_blocks;
  Tensor totals;  ///< [adapters, 2] f64: the loss, and the gradient's squares
  Tensor decoding_lists;
};

Placement placement_for(const ModelSetup& model, const Layout& layout, const MemoryOptions& options, Arenas& arenas);

/// Every tensor of a stage. Building it touches no device, so the planner builds it too, to count its bytes.
struct StageMemory {
  /// Offloaded layers take their inputs from two buffers in turn, so that one is copied while the other is in use.
  static constexpr int offload_buffer_count = 2;

  StageMemory(const Placement& place, const Layout& layout, int stage)
      : StageMemory(place, layout, stage, largest_needs(place)) {}

  std::vector<Adapter> adapters;
  StageScratch scratch;
  std::vector<RangeMemory> ranges;
  std::vector<Tensor> offload_buffers;
  std::vector<StreamedLayer> streamed_layers;
  std::optional<Head> head;

 private:
  StageMemory(const Placement& place, const Layout& layout, int stage, const LayerNeeds& largest);
  void take_range(const Placement& place, const Layout& layout, int index, const SharedRegions& shared);
  DecoderLayer take_layer(const Placement& place, const Layout& layout, int layer, int slots, SharedRegions shared);

  std::vector<Arena> matrix_buffers_;
};

Arenas count_stage_memory(const ModelSetup& model, const Layout& layout, int stage);

}  // namespace pptrain
