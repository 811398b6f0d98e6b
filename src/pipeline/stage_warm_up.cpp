#include "pptrain/base/activity.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {
namespace {

/// Far enough into the range to meet each kind of layer: frozen, first adapted, adapted, and frozen again.
size_t layers_to_warm(const RangeMemory& range, const AdapterSpec& adapter) {
  const int first = range.layers.front().index();
  const int last = range.layers.back().index();
  int needed = adapter.first_layer <= last ? std::clamp(adapter.first_layer + 1, first, last) : first;
  if (adapter.last_layer < last) needed = std::max(needed, adapter.last_layer + 1);
  return needed - first + 1;
}

}  // namespace

/// CUDA loads a kernel at its first launch, and that can deadlock against a transfer that waits on the device.
/// So each kind of layer, the head and the optimizer run at every size before the first transfer.
void Stage::run_every_shape() {
  note_progress("running each kernel once");
  const int64_t row_multiple = traits_of(layout_.device).row_multiple;
  for (int64_t rows = layout_.token_multiple; rows <= layout_.token_capacity; rows += layout_.token_multiple) {
    const std::vector<int32_t> zeros(rows);
    // The head's few sizes come round in turn.
    const int64_t targets = (rows / layout_.token_multiple - 1) * row_multiple % Head::chunk_tokens + row_multiple;
    const MicroBatch blank{zeros, zeros, std::vector<uint32_t>(rows), std::vector(targets, -1),
                           std::vector(targets, ignored_label)};
    for (const auto& [index, range] : ranges_) {
      const size_t layers = layers_to_warm(range.memory, model_.adapter);
      const Task with_gradient{{true, true}, 0.0F};
      const Work training{range, blank, 0, with_gradient};
      for (const Ring* ring : {&range.inputs, &range.outputs, &range.gradients}) backend_.zero(training.in(*ring));
      const Continuation start{std::span(zeros).first(1)};
      forward({range, blank, 0, {{}, {}, {}, layout_.cache_tokens > 0 ? &start : nullptr}}, layers);
      // Any product may have to stay exact, so both arithmetics run.
      std::vector<uint8_t> other;
      for (int turn = 0; turn < (layout_.int8_matmul ? 2 : 1); ++turn) {
        forward(training, layers);
        backward(training, layers);
        int8_choice_.swap(other);
      }
    }
    backend_.finish();
  }
  backend_.accumulate(memory_.adapters.gradient(), Summand::squares, memory_.totals.column_range(1, 1));
  update({0, 1, 0, 0, 0, 1, 1}, {0, 1, 0, 0, 0, 1, 1});
  memory_.adapters.clear(backend_);
  backend_.zero(memory_.totals);
  if (layout_.replicas > 1) transport_.sum_replicas(memory_.adapters.gradient());
}

}  // namespace pptrain
