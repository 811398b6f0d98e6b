// One micro-batch through one range of layers.

#include "pptrain/base/activity.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/model/rope.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

Pass Stage::pass_of(const Work& work) {
  const Slot& slot = work.slot();
  Pass pass{backend_, memory_.scratch, slot.positions, slot.rope_rows, slot.token_keys, work.task.kind};
  if (work.task.continuation) pass.cached_rows = std::ssize(work.task.continuation->tokens);
  if (pass.kind.training) pass.int8_choice = int8_choice_;
  if (!errors_.empty()) {
    pass.errors = errors_;
    pass.measured_rows = std::ranges::max(work.tokens.target_rows) + 1;
  }
  return pass.part(0, work.tokens.rows());
}

std::vector<int32_t> Stage::rope_rows_of(const Work& work) const {
  const RopeSpec& rope = model_.spec.rope;
  if (!work.task.continuation) return rope_rows(rope, positions(), work.tokens.positions);
  std::vector<int32_t> rows = work.tokens.positions;
  for (int32_t& row : rows)
    row += static_cast<int32_t>(work.task.continuation->known_tokens > rope.short_length ? positions() : 0);
  return rows;
}

bool Stage::is_offloaded(const Work& work, size_t layer) const {
  const std::vector<DecoderLayer>& layers = work.range.memory.layers;
  return layer < layers.size() && layout_.recompute[layers[layer].index()] == RecomputePolicy::offload;
}

Tensor Stage::input_of(const Work& work, size_t layer) const {
  if (layer == 0) return work.in(work.range.inputs);
  if (layer == work.range.memory.layers.size()) return work.in(work.range.outputs);
  return (is_offloaded(work, layer) ? memory_.transit[layer % 2] : work.slot().inputs[layer]).top(work.tokens.rows());
}

void Stage::forward(const Work& work, size_t layers) {
  const Range& range = work.range;
  const Pass pass = pass_of(work);
  backend_.upload(work.tokens.positions.data(), pass.positions);
  backend_.upload(rope_rows_of(work).data(), pass.rope_rows);
  backend_.upload(work.tokens.token_keys.data(), pass.token_keys);

  if (range.memory.index == 0) embedding_->look_up(backend_, work.tokens.tokens, input_of(work, 0));
  for (size_t layer = 0; layer < layers; ++layer) {
    if (stop_requested()) return;  // the transfers go on, so that the ranks stay in step
    note_progress();
    const Tensor input = input_of(work, layer);
    if (is_offloaded(work, layer) && work.task.target_weight)
      copy_streams_[layer % 2]->copy(input, work.slot().inputs[layer].top(input.rows));
    if (is_offloaded(work, layer + 1)) copy_streams_[(layer + 1) % 2]->acquire();  // before its buffer is written again
    const DecoderLayer& decoder = range.memory.layers[layer];
    decoder.forward(pass, input, work.slot().activations[layer].top(input.rows), layout_.recompute[decoder.index()],
                    input_of(work, layer + 1));
  }
  if (ends_model(range)) run_head(work);
}

void Stage::run_head(const Work& work) {
  const Head& head = *memory_.head;
  const Tensor hidden = work.in(work.range.outputs);
  const Task& task = work.task;
  if (task.continuation) {
    logits_ = head.logits(backend_, hidden, static_cast<int32_t>(task.continuation->tokens.size()) - 1);
    return;
  }
  std::optional<LossGradient> gradient;
  if (task.target_weight) gradient = {work.in(work.range.gradients), *task.target_weight, work.tokens.target_weights};
  head.run(backend_, hidden, work.tokens.target_rows, work.tokens.target_labels, memory_.totals.column_range(0, 1),
           gradient);
  if (task.example_losses.empty()) return;
  const std::vector<float> losses = head.losses(backend_, std::ssize(work.tokens.target_rows));
  for (size_t target = 0; target < losses.size(); ++target)
    task.example_losses[work.tokens.target_examples[target]] += losses[target];
}

void Stage::backward(const Work& work, size_t layers) {
  const Range& range = work.range;
  const Pass pass = pass_of(work);
  const auto start_fetching = [&](size_t layer) {
    if (is_offloaded(work, layer))
      copy_streams_[layer % 2]->copy(work.slot().inputs[layer].top(pass.rows()), input_of(work, layer));
  };
  const Tensor gradient = work.in(range.gradients);
  start_fetching(layers - 1);
  backend_.quantize_input(range.memory.layers[layers - 1].gradient_operand(pass, gradient));
  for (size_t layer = layers; layer-- > 0 && !stop_requested();) {
    note_progress();
    if (layer > 0) start_fetching(layer - 1);
    if (is_offloaded(work, layer)) copy_streams_[layer % 2]->acquire();
    const DecoderLayer& decoder = range.memory.layers[layer];
    if (decoder.index() < model_.adapter.first_layer) continue;
    decoder.backward(
        pass, input_of(work, layer), work.slot().activations[layer].top(pass.rows()),
        layout_.recompute[decoder.index()],
        layer > 0 ? range.memory.layers[layer - 1].gradient_operand(pass, gradient) : QuantizedInput{gradient});
  }
}

}  // namespace pptrain
