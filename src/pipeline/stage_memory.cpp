#include "pptrain/pipeline/stage_memory.hpp"

#include "decoded_batch.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {
namespace {

std::vector<Tensor> take_streams(const Placement& place, int count) {
  std::vector<Tensor> streams(count);
  for (Tensor& stream : streams) stream = place.take_stream();
  return streams;
}

}  // namespace

Placement placement_for(const ModelSetup& model, const Layout& layout, const MemoryOptions& options, Arenas& arenas) {
  return {.model = model,
          .arena = arenas.device,
          .host_arena = arenas.host,
          .precision = layout.precision,
          .int8_matmul = layout.int8_matmul,
          .int8_head = layout.int8_head,
          .tokens = layout.token_capacity,
          .mlp_tokens = options.mlp_tokens,
          .cache = layout.cache};
}

Slot::Slot(const Placement& place)
    : positions(place.arena.take(Purpose::activations, DType::i32, 1, place.tokens)),
      long_rope_rows(place.arena.take(Purpose::activations, DType::i32, 1, place.tokens)),
      token_keys(place.arena.take(Purpose::activations, DType::i32, 1, place.tokens)) {}

StageScratch::StageScratch(const Placement& place, const LayerNeeds& largest, int64_t dequantized_bytes)
    : linear(place, largest.linear, dequantized_bytes),
      rope_tables(place),
      for_blocks(place.arena.take_region(Purpose::scratch, largest.scratch_bytes)),
      totals(place.arena.take(Purpose::scratch, DType::f64, std::ssize(place.model.adapters()), 2)),
      decoding_lists(place.arena.take(Purpose::scratch, DType::i32,
                                      place.cache.sequences > 0 ? DecodedBatch::list_count : 0, place.tokens)) {}

StageMemory::StageMemory(const Placement& place, const Layout& layout, int stage, const LayerNeeds& largest)
    : adapters(take_adapters(place, layout.layers_of(stage), layout.memory_options[stage].optimizer_on_host)),
      scratch(place, largest, layout.memory_options[stage].dequantized_bytes) {
  RecomputePolicy most_frugal = RecomputePolicy::keep;
  for (const int layer : layout.layers_of(stage)) {
    most_frugal = std::max(most_frugal, layout.recompute[layer]);
    if (layout.streamed_layers.contains(layer) && std::ssize(matrix_buffers_) < WeightStream::buffer_count)
      matrix_buffers_.push_back(place.arena.take_region(Purpose::weights, largest.matrix_bytes));
  }
  const SharedRegions shared{
      place.arena.take_region(Purpose::activations, most_frugal > RecomputePolicy::keep ? largest.activation_bytes : 0),
      scratch.for_blocks};
  if (most_frugal == RecomputePolicy::offload) offload_buffers = take_streams(place, offload_buffer_count);
  for (int index = 0; index < std::ssize(layout.ranges); ++index) {
    if (layout.ranges[index].stage == stage) take_range(place, layout, index, shared);
  }
  if (layout.ranges.back().stage == stage) head.emplace(place);
}

void StageMemory::take_range(const Placement& place, const Layout& layout, int index, const SharedRegions& shared) {
  const LayerRange& range = layout.ranges[index];
  const RingSizes rings(layout.stages, index, static_cast<int>(layout.ranges.size()));
  RangeMemory& memory = ranges.emplace_back();
  memory.index = index;
  memory.inputs = take_streams(place, rings.inputs);
  memory.outputs = take_streams(place, rings.outputs);
  memory.gradients = take_streams(place, rings.gradients);
  while (std::ssize(memory.slots) < rings.slots) memory.slots.emplace_back(place);
  for (int layer = range.first; layer < range.first + range.count; ++layer) {
    const bool offloaded = layout.recompute[layer] == RecomputePolicy::offload;
    expect(!offloaded || layer > range.first, "a range's first input to stay on the device");
    memory.layers.push_back(take_layer(place, layout, layer, rings.slots, shared));
    for (Slot& slot : memory.slots)
      slot.inputs.push_back(layer == range.first ? Tensor{}
                                                 : place.in(offloaded ? place.host_arena : place.arena).take_stream());
  }
}

DecoderLayer StageMemory::take_layer(const Placement& place, const Layout& layout, int layer, int slots,
                                     SharedRegions shared) {
  if (layout.streamed_layers.contains(layer))
    shared.matrices = matrix_buffers_[streamed_layers.size() % WeightStream::buffer_count];
  LayerPlacement layer_place(place, layer, layout.recompute[layer], slots, shared);
  DecoderLayer built(layer_place);
  if (shared.matrices) {
    const int64_t bytes = layer_place.matrix_arena().used();
    streamed_layers.push_back({layer, place.host_arena.take(Purpose::weights, DType::u8, 1, bytes),
                               shared.matrices->take(Purpose::weights, DType::u8, 1, bytes)});
  }
  return built;
}

Arenas count_stage_memory(const ModelSetup& model, const Layout& layout, int stage) {
  Arenas counters;
  const StageMemory memory(placement_for(model, layout, layout.memory_options[stage], counters), layout, stage);
  return counters;
}

}  // namespace pptrain
