#include "pptrain/pipeline/stage.hpp"

#include <algorithm>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/stop.hpp"
#include "pptrain/model/eight_bit.hpp"
#include "pptrain/model/rope.hpp"

namespace pptrain {

namespace {

Arenas allocate_arenas(const Arenas& counted, Backend& backend, std::vector<DeviceMemory>& blocks) {
  Arenas arenas;
  arenas.device =
      Arena(std::span(blocks.emplace_back(backend.allocate(counted.device.used())).get(), counted.device.used()));
  if (const int64_t bytes = counted.host.used()) {
    arenas.host = Arena(std::span(blocks.emplace_back(backend.allocate_pinned(bytes)).get(), bytes));
  }
  return arenas;
}

}  // namespace

Stage::Ring::Ring(Transport& transport, std::span<const Tensor> buffers) {
  for (const Tensor& buffer : buffers) mailboxes_.push_back(transport.open(buffer));
}

void Stage::Ring::acquire_all() const {
  for (const auto& mailbox : mailboxes_) mailbox->acquire();
}

Stage::Stage(const ModelSetup& model, const Layout& layout, int rank, Backend& backend, Transport& transport)
    : model_(model),
      layout_(layout),
      rank_(rank),
      backend_(backend),
      transport_(transport),
      arenas_(allocate_arenas(count_stage_memory(model, layout, layout.stage_of(rank)), backend, blocks_)),
      memory_(placement_for(model_, layout, layout.economies[layout.stage_of(rank)], arenas_), layout,
              layout.stage_of(rank)),
      shuttles_{backend.make_shuttle(), backend.make_shuttle()},
      in_8_bits_(layout.eight_bit ? model.spec.layers * entries_per_layer : 0, 1) {
  for (const RangeMemory& range : memory_.ranges) {
    ranges_.emplace(range.index,
                    Range{range, {transport, range.inputs}, {transport, range.outputs}, {transport, range.gradients}});
  }
}

void Stage::load(WeightSource& source) {
  const Loader loader{backend_, source, memory_.scratch.product.expansion};
  for (const RangeMemory& range : memory_.ranges) {
    std::optional<ProgressBar> bar;
    if (rank_ == 0) bar.emplace("Loading", std::ssize(range.layers));
    for (const DecoderLayer& layer : range.layers) {
      note_progress(fmt::format("loading layer {}", layer.index()));
      layer.load(loader);
      if (bar) bar->update(layer.index() + 1 - range.layers[0].index(), fmt::format("layer {}", layer.index()));
    }
  }
  note_progress("loading the embedding or the head");
  if (ranges_.contains(0)) embedding_.emplace(source, model_.spec);
  if (memory_.head) memory_.head->load(loader, model_.spec);
  backend_.upload(rope_table(model_.spec.rope, layout_.token_capacity).data(), memory_.scratch.rope_table);
  if (const auto& rope = model_.spec.window_rope)
    backend_.upload(rope_table(*rope, layout_.token_capacity).data(), memory_.scratch.window_rope_table);

  memory_.adapters.clear(backend_);
  backend_.zero(memory_.totals);
  if (layout_.device == DeviceKind::cuda) run_every_shape();
  backend_.finish();
}

/// CUDA loads a kernel at its first launch, and that can deadlock against a transfer that waits on the device.
/// So two layers, the head and the optimizer run at every size before the first transfer.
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
      const size_t layers = std::min<size_t>(range.memory.layers.size(), index == 0 ? 2 : 1);
      const Work training{range, blank, 0, 0.0F};
      for (const Ring* ring : {&range.inputs, &range.outputs, &range.gradients}) backend_.zero(training.in(*ring));
      forward({range, blank, 0, std::nullopt}, layers);
      // Any product may have to stay exact, so both arithmetics run.
      std::vector<uint8_t> other;
      for (int turn = 0; turn < (layout_.eight_bit ? 2 : 1); ++turn) {
        forward(training, layers);
        backward(training, layers);
        in_8_bits_.swap(other);
      }
    }
    backend_.finish();
  }
  backend_.accumulate(memory_.adapters.gradient(), Summand::squares, memory_.totals.column_range(1, 1));
  update({0, 1, 0, 0, 0, 1, 1});
  memory_.adapters.clear(backend_);
  backend_.zero(memory_.totals);
  if (layout_.replicas > 1) transport_.sum_replicas(memory_.adapters.gradient());
}

std::vector<double> Stage::measure_8_bit_errors(std::span<const MicroBatch> micro_batches, float target_weight) {
  errors_.resize(in_8_bits_.size());
  train(micro_batches, target_weight);
  discard_gradient();
  return std::exchange(errors_, {});
}

StageTotals Stage::train(std::span<const MicroBatch> micro_batches, float target_weight) {
  run(one_forward_one_backward(layout_.stages, static_cast<int>(micro_batches.size()), layout_.chunks), micro_batches,
      target_weight);
  note_progress("summing the gradients");
  const Tensor& gradient = memory_.adapters.gradient();
  if (layout_.replicas > 1) transport_.sum_replicas(gradient);
  if (layout_.replica_of(rank_) == 0)
    backend_.accumulate(gradient, Summand::squares, memory_.totals.column_range(1, 1));
  return collect_totals();
}

StageTotals Stage::evaluate(std::span<const MicroBatch> micro_batches) {
  run(forward_only(layout_.stages, static_cast<int>(micro_batches.size()), layout_.chunks), micro_batches,
      std::nullopt);
  return collect_totals();
}

StageTotals Stage::collect_totals() {
  std::array<double, 2> totals{};
  backend_.download(memory_.totals, totals.data());
  backend_.zero(memory_.totals);
  return {totals[0], totals[1], stop_requested()};
}

void Stage::run(const Schedule& schedule, std::span<const MicroBatch> micro_batches,
                std::optional<float> target_weight) {
  check_schedule(schedule);
  for (const Action& action : schedule[layout_.stage_of(rank_)]) {
    note_progress(fmt::format("at \"{}\" in the schedule", action.label()));
    perform(action, {ranges_.at(action.range), micro_batches[action.micro_batch], action.micro_batch, target_weight});
  }
  for (const auto& [index, range] : ranges_) {
    range.outputs.acquire_all();
    range.gradients.acquire_all();
  }
}

void Stage::perform(const Action& action, const Work& work) {
  const Range& range = work.range;
  const int64_t rows = work.tokens.rows();
  const auto peer = [&] {
    return layout_.rank_of(layout_.replica_of(rank_), layout_.ranges[action.counterpart().range].stage);
  };
  switch (action.kind) {
    case Action::Kind::receive_input:
      return range.inputs[work.number].receive(rows, peer());

    case Action::Kind::send_output:
      return range.outputs[work.number].send(rows, peer());
    case Action::Kind::receive_gradient:
      return range.gradients[work.number].receive(rows, peer());
    case Action::Kind::send_gradient:
      return range.gradients[work.number].send(rows, peer());
    case Action::Kind::forward:
    case Action::Kind::backward:
      return compute(action, work);
  }
}

void Stage::compute(const Action& action, const Work& work) {
  const Range& range = work.range;
  const bool is_forward = action.kind == Action::Kind::forward;
  std::vector mailboxes{&range.inputs[work.number]};
  if (is_forward) mailboxes.push_back(&range.outputs[work.number]);
  if (!is_forward || ends_model(range)) mailboxes.push_back(&range.gradients[work.number]);

  for (Mailbox* mailbox : mailboxes) mailbox->acquire();
  backend_.name_range(action.label());
  if (timeline_) timeline_->push_back({action, backend_.stamp(), {}});
  is_forward ? forward(work, range.memory.layers.size()) : backward(work, range.memory.layers.size());
  if (timeline_) timeline_->back().end = backend_.stamp();
  backend_.name_range("");
  for (Mailbox* mailbox : mailboxes) mailbox->release();
}

Pass Stage::pass_of(const Work& work) {
  const Slot& slot = work.slot();
  Pass pass{backend_, memory_.scratch, slot.positions, slot.rope_rows, slot.token_keys, work.target_weight.has_value()};
  if (pass.training) pass.in_8_bits = in_8_bits_;
  if (!errors_.empty()) {
    pass.errors = errors_;
    pass.measured_rows = std::ranges::max(work.tokens.target_rows) + 1;
  }
  return pass.part(0, work.tokens.rows());
}

bool Stage::is_offloaded(const Work& work, size_t layer) const {
  const std::vector<DecoderLayer>& layers = work.range.memory.layers;
  return layer < layers.size() && layout_.retention[layers[layer].index()] == Retention::offload;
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
  backend_.upload(rope_rows(model_.spec.rope, layout_.token_capacity, work.tokens.positions).data(), pass.rope_rows);
  backend_.upload(work.tokens.token_keys.data(), pass.token_keys);

  if (range.memory.index == 0) embedding_->look_up(backend_, work.tokens.tokens, input_of(work, 0));
  for (size_t layer = 0; layer < layers; ++layer) {
    if (stop_requested()) return;  // the transfers go on, so that the ranks stay in step
    note_progress();
    const Tensor input = input_of(work, layer);
    if (is_offloaded(work, layer) && pass.training)
      shuttles_[layer % 2]->copy(input, work.slot().inputs[layer].top(input.rows));
    if (is_offloaded(work, layer + 1)) shuttles_[(layer + 1) % 2]->acquire();  // before its buffer is written again
    const DecoderLayer& decoder = range.memory.layers[layer];
    decoder.forward(pass, input, work.slot().activations[layer].top(input.rows), layout_.retention[decoder.index()],
                    input_of(work, layer + 1));
  }
  if (!ends_model(range)) return;

  std::optional<LossGradient> gradient;
  if (work.target_weight) gradient = {work.in(range.gradients), *work.target_weight};
  memory_.head->run(backend_, work.in(range.outputs), work.tokens.target_rows, work.tokens.target_labels,
                    memory_.totals.column_range(0, 1), gradient);
}

void Stage::backward(const Work& work, size_t layers) {
  const Range& range = work.range;
  const Pass pass = pass_of(work);
  const auto start_fetching = [&](size_t layer) {
    if (is_offloaded(work, layer))
      shuttles_[layer % 2]->copy(work.slot().inputs[layer].top(pass.rows()), input_of(work, layer));
  };
  const Tensor gradient = work.in(range.gradients);
  start_fetching(layers - 1);
  backend_.encode(range.memory.layers[layers - 1].gradient_operand(pass, gradient));
  for (size_t layer = layers; layer-- > 0 && !stop_requested();) {
    note_progress();
    if (layer > 0) start_fetching(layer - 1);
    if (is_offloaded(work, layer)) shuttles_[layer % 2]->acquire();
    const DecoderLayer& decoder = range.memory.layers[layer];
    decoder.backward(pass, input_of(work, layer), work.slot().activations[layer].top(pass.rows()),
                     layout_.retention[decoder.index()],
                     layer > 0 ? range.memory.layers[layer - 1].gradient_operand(pass, gradient) : Operand{gradient});
  }
}

}  // namespace pptrain
