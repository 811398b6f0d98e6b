// One micro-batch through one range of layers.

#include <utility>

#include "decoded_batch.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

Pass Stage::pass_of(const Work& work) {
  const Slot& slot = work.slot();
  Pass pass{backend_,          memory_.scratch.linear, memory_.scratch.rope_tables, work.task.options,
            work.slot_index(), slot.positions,         slot.long_rope_rows,         slot.token_keys};
  if (const auto* decoding = std::get_if<Decoding>(&work.task.goal)) pass.decoded = &(*decoding)->rows;
  if (const auto* training = std::get_if<Training>(&work.task.goal)) {
    pass.has_backward = true;
    if (!training->int8_errors.empty())
      pass.calibration = {training->int8_errors, std::ranges::max(work.tokens.target_rows) + 1};
  }
  return pass.part(0, work.tokens.rows());
}

bool Stage::is_offloaded(const Work& work, size_t layer) {
  const std::vector<DecoderLayer>& layers = work.range.memory.layers;
  return layer < layers.size() && layers[layer].policy() == RecomputePolicy::offload;
}

Tensor Stage::input_of(const Work& work, size_t layer) const {
  if (layer == 0) return work.in(work.range.inputs);
  if (layer == work.range.memory.layers.size()) return work.in(work.range.outputs);
  const Tensor& whole = is_offloaded(work, layer) ? memory_.offload_buffers[layer % 2] : work.slot().inputs[layer];
  return whole.top(work.tokens.rows());
}

void Stage::embed_early(std::span<const MicroBatch> micro_batches) {
  if (!embedding_ || micro_batches.empty()) return;
  embedded_tokens_ = micro_batches[0].tokens;
  embedding_->look_up(backend_, embedded_tokens_, ranges_.at(0).inputs[0].buffer().top(micro_batches[0].rows()));
}

void Stage::start_forward(const Work& work, const Pass& pass) {
  const auto* decoding = std::get_if<Decoding>(&work.task.goal);
  const auto lengths = decoding ? std::span((*decoding)->lengths) : std::span<const int32_t>();
  backend_.upload(work.tokens.positions.data(), pass.positions);
  backend_.upload(pass.rope_tables.long_rope_rows(work.tokens.positions, lengths).data(), pass.long_rope_rows);
  backend_.upload(work.tokens.token_keys.data(), pass.token_keys);
  if (work.range.memory.index == 0 && std::exchange(embedded_tokens_, {}) != work.tokens.tokens)
    embedding_->look_up(backend_, work.tokens.tokens, input_of(work, 0));
  const Adapter* applied = pass.options.adapter;
  if (work.range.memory.index != 0 || !applied || !applied->embedding_rows()) return;
  // Not with the look-up, which may come before the last step's update.
  applied->parameters().await_update(0);
  applied->embedding_rows()->forward(backend_, work.tokens.tokens, input_of(work, 0));
}

void Stage::forward(const Work& work) {
  const std::vector<DecoderLayer>& layers = work.range.memory.layers;
  const Pass pass = pass_of(work);
  start_forward(work, pass);
  pass.measure(layers[0].forward_input(pass, input_of(work, 0)));
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (stop_requested()) return;  // the transfers go on, so that the ranks stay in step
    note_progress();
    if (pass.options.adapter) pass.options.adapter->parameters().await_update(layers[layer].index());
    weight_stream_.await(layers[layer].index(), Direction::forward);
    const Tensor input = input_of(work, layer);
    if (is_offloaded(work, layer) && pass.has_backward)
      copy_streams_[layer % 2]->copy(input, work.slot().inputs[layer].top(input.rows));
    if (is_offloaded(work, layer + 1)) copy_streams_[(layer + 1) % 2]->acquire();  // before its buffer is written again
    const Tensor output = input_of(work, layer + 1);
    layers[layer].forward(
        pass, input, layer + 1 < layers.size() ? layers[layer + 1].forward_input(pass, output) : MatmulInput{output});
  }
  if (ends_model(work.range)) run_head(work);
}

void Stage::run_head(const Work& work) {
  const Head& head = *memory_.head;
  const Tensor hidden = work.in(work.range.outputs);
  if (const auto* decoding = std::get_if<Decoding>(&work.task.goal))
    return draw_tokens(pass_of(work), **decoding, hidden);
  std::optional<LossGradient> gradient;
  if (const auto* training = std::get_if<Training>(&work.task.goal))
    gradient = {work.in(work.range.gradients), training->target_weight, work.tokens.target_weights};
  head.run(pass_of(work), hidden, work.tokens.target_rows, work.tokens.target_labels,
           totals_of(work.task.options.adapter).column_range(0, 1), gradient);
  const auto* scoring = std::get_if<Scoring>(&work.task.goal);
  if (!scoring || scoring->example_losses.empty()) return;
  const std::vector<float> losses = head.losses(backend_, std::ssize(work.tokens.target_rows));
  for (size_t target = 0; target < losses.size(); ++target)
    scoring->example_losses[work.tokens.target_examples[target]] += losses[target];
}

void Stage::backward(const Work& work) {
  const std::vector<DecoderLayer>& layers = work.range.memory.layers;
  const Pass pass = pass_of(work);
  const auto start_fetching = [&](size_t layer) {
    if (is_offloaded(work, layer))
      copy_streams_[layer % 2]->copy(work.slot().inputs[layer].top(pass.rows()), input_of(work, layer));
  };
  const Tensor gradient = work.in(work.range.gradients);
  start_fetching(layers.size() - 1);
  pass.measure(layers.back().gradient_input(pass, gradient));
  for (size_t layer = layers.size(); layer-- > 0 && !stop_requested();) {
    note_progress();
    if (layer > 0) start_fetching(layer - 1);
    if (is_offloaded(work, layer)) copy_streams_[layer % 2]->acquire();
    if (!layers[layer].has_backward()) continue;
    weight_stream_.await(layers[layer].index(), Direction::backward);
    layers[layer].backward(pass, input_of(work, layer),
                           layer > 0 ? layers[layer - 1].gradient_input(pass, gradient) : MatmulInput{gradient});
  }
  if (work.range.memory.index == 0 && pass.options.adapter->embedding_rows())
    pass.options.adapter->embedding_rows()->backward(backend_, work.tokens.tokens, gradient);
}

}  // namespace pptrain
