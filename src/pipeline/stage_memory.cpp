#include "pptrain/pipeline/stage_memory.hpp"

#include "pptrain/base/expect.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {
namespace {

std::vector<Tensor> take_hidden_states(const Placement& place, int count) {
  std::vector<Tensor> states(count);
  for (Tensor& state : states) state = take_hidden_state(place);
  return states;
}

}  // namespace

Placement placement_for(const ModelSetup& model, const Layout& layout, const MemoryOptions& memory_options,
                        Arenas& arenas) {
  return {model,
          arenas.device,
          arenas.host,
          layout.precision,
          layout.int8_matmul,
          layout.token_capacity,
          memory_options.mlp_tokens,
          layout.cache_tokens};
}

Tensor take_hidden_state(const Placement& place) {
  return place.per_token(Purpose::activations, place.model.spec.hidden);
}

Tensor take_totals(const Placement& place) { return place.arena.take(Purpose::scratch, DType::f64, 1, 2); }

Slot::Slot(const Placement& place)
    : positions(place.arena.take(Purpose::activations, DType::i32, 1, place.tokens)),
      rope_rows(place.arena.take(Purpose::activations, DType::i32, 1, place.tokens)),
      token_keys(place.arena.take(Purpose::activations, DType::i32, 1, place.tokens)) {}

StageMemory::StageMemory(const Placement& place, const Layout& layout, int stage)
    : adapters(place, layout.layers_of(stage), layout.memory_options[stage].optimizer_on_host),
      scratch(place, layout.memory_options[stage].dequantized_bytes),
      totals(take_totals(place)) {
  for (int index = 0; index < std::ssize(layout.ranges); ++index) {
    if (layout.ranges[index].stage == stage) take_range(place, layout, index);
  }
  if (layout.ranges.back().stage == stage) head.emplace(place);
}

void StageMemory::take_range(const Placement& place, const Layout& layout, int index) {
  const LayerRange& range = layout.ranges[index];
  const RingSizes rings(layout.stages, index, static_cast<int>(layout.ranges.size()));
  RangeMemory& memory = ranges.emplace_back(RangeMemory{index,
                                                        {},
                                                        {},
                                                        take_hidden_states(place, rings.inputs),
                                                        take_hidden_states(place, rings.outputs),
                                                        take_hidden_states(place, rings.gradients)});
  while (std::ssize(memory.slots) < rings.slots) memory.slots.emplace_back(place);
  for (int layer = range.first; layer < range.first + range.count; ++layer) {
    const RecomputePolicy recompute = layout.recompute[layer];
    const bool offloaded = recompute == RecomputePolicy::offload;
    expect(!offloaded || layer > range.first, "a range's first input to stay on the device");
    memory.layers.emplace_back(place, adapters, layer);
    if (offloaded && transit.empty()) transit = take_hidden_states(place, transit_count);
    for (Slot& slot : memory.slots) {
      slot.inputs.push_back(layer == range.first ? Tensor{} : take_hidden_state(offloaded ? place.on_host() : place));
      slot.activations.push_back(take_activations(place, recompute));
    }
  }
}

Activations StageMemory::take_activations(const Placement& place, RecomputePolicy recompute) {
  expect(recompute >= RecomputePolicy::recompute || place.mlp_tokens == place.tokens, "a sliced MLP to be recomputed");
  if (recompute == RecomputePolicy::keep) return {place, Purpose::activations, {place, Purpose::activations}};
  if (!shared_cheap_) shared_cheap_.emplace(place, Purpose::activations);
  if (recompute == RecomputePolicy::cheap) return {place, Purpose::activations, *shared_cheap_};
  if (!recomputed_) recomputed_.emplace(place, Purpose::activations, *shared_cheap_);
  return *recomputed_;
}

Arenas count_stage_memory(const ModelSetup& model, const Layout& layout, int stage) {
  Arenas counters;
  const StageMemory memory(placement_for(model, layout, layout.memory_options[stage], counters), layout, stage);
  return counters;
}

}  // namespace pptrain
