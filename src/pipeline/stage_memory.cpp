#include "pptrain/pipeline/stage_memory.hpp"

#include <algorithm>

#include "pptrain/schedule/schedule.hpp"

namespace pptrain {
namespace {

int layers_of(const Layout& layout, int stage) {
  int count = 0;
  for (const LayerRange& range : layout.ranges) count += range.stage == stage ? range.count : 0;
  return count;
}

std::vector<Tensor> take_hidden_states(const Placement& place, int count) {
  std::vector<Tensor> states(count);
  for (Tensor& state : states) state = place.per_token(Purpose::activations, place.model.spec.hidden);
  return states;
}

Slot take_slot(const Placement& place, std::span<const Retention> retention) {
  Slot slot{place.arena.take(Purpose::activations, DType::i32, 1, place.tokens),
            place.arena.take(Purpose::activations, DType::i32, 1, place.tokens),
            take_hidden_states(place, static_cast<int>(retention.size()) - 1),
            {}};
  for (const Retention kept : retention) {
    std::optional<Activations>& activations = slot.activations.emplace_back();
    if (kept == Retention::keep) activations.emplace(place, Purpose::activations);
  }
  return slot;
}

RangeMemory take_range(const Placement& place, AdapterStore& adapters, const Layout& layout, int index) {
  const LayerRange& range = layout.ranges[index];
  const int slots = in_flight(layout.stages, index);
  const bool first = index == 0;
  const bool last = index + 1 == std::ssize(layout.ranges);
  RangeMemory memory{index,
                     {},
                     {},
                     take_hidden_states(place, first ? slots : slots + 1),
                     take_hidden_states(place, last ? 1 : 2),
                     take_hidden_states(place, first && last ? 1 : 2)};
  for (int layer = 0; layer < range.count; ++layer) memory.layers.emplace_back(place, adapters, range.first + layer);
  for (int slot = 0; slot < slots; ++slot) {
    memory.slots.push_back(take_slot(place, std::span(layout.retention).subspan(range.first, range.count)));
  }
  return memory;
}

}  // namespace

StageMemory::StageMemory(const ModelSetup& model, const Layout& layout, int stage, Arena& arena)
    : StageMemory({model, arena, traits_of(layout.device).precision, layout.token_capacity}, layout, stage) {}

StageMemory::StageMemory(const Placement& place, const Layout& layout, int stage)
    : adapters(place, layers_of(layout, stage)),
      scratch(place, traits_of(layout.device).expansion_bytes),
      totals(place.arena.take(Purpose::scratch, DType::f64, 1, 2)) {
  for (int index = 0; index < std::ssize(layout.ranges); ++index) {
    if (layout.ranges[index].stage != stage) continue;
    const auto& kept = ranges.emplace_back(take_range(place, adapters, layout, index)).slots[0].activations;
    if (!recomputed && std::ranges::any_of(kept, std::logical_not())) recomputed.emplace(place, Purpose::scratch);
  }
  if (layout.ranges.back().stage == stage) head.emplace(place, layout.loss_chunk_tokens);
}

Arena count_stage_memory(const ModelSetup& model, const Layout& layout, int stage) {
  Arena counter;
  const StageMemory memory(model, layout, stage, counter);
  return counter;
}

}  // namespace pptrain
