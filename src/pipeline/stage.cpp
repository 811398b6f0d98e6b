#include "pptrain/pipeline/stage.hpp"

#include <algorithm>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/model/int8_error.hpp"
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
  for (const Tensor& buffer : buffers) buffers_.push_back(transport.open(buffer));
}

void Stage::Ring::acquire_all() const {
  for (const auto& transfer_buffer : buffers_) transfer_buffer->acquire();
}

Stage::Stage(const ModelSetup& model, const Layout& layout, int rank, Backend& backend, Transport& transport)
    : model_(model),
      layout_(layout),
      rank_(rank),
      backend_(backend),
      transport_(transport),
      arenas_(allocate_arenas(count_stage_memory(model, layout, layout.stage_of(rank)), backend, blocks_)),
      memory_(placement_for(model_, layout, layout.memory_options[layout.stage_of(rank)], arenas_), layout,
              layout.stage_of(rank)),
      copy_streams_{backend.make_copy_stream(), backend.make_copy_stream()},
      int8_choice_(layout.int8_matmul ? model.spec.layers * entries_per_layer : 0, 1) {
  for (const RangeMemory& range : memory_.ranges) {
    ranges_.emplace(range.index,
                    Range{range, {transport, range.inputs}, {transport, range.outputs}, {transport, range.gradients}});
  }
}

void Stage::load(WeightSource& source) {
  const Loader loader{backend_, source, memory_.scratch.product.dequantized};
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
  backend_.upload(rope_table(model_.spec.rope, positions()).data(), memory_.scratch.rope_table);
  if (const auto& rope = model_.spec.window_rope)
    backend_.upload(rope_table(*rope, positions()).data(), memory_.scratch.window_rope_table);

  memory_.adapters.clear(backend_);
  backend_.zero(memory_.totals);
  if (layout_.device == DeviceKind::cuda) run_every_shape();
  backend_.finish();
}

std::vector<double> Stage::measure_8_bit_errors(std::span<const MicroBatch> micro_batches, float target_weight) {
  errors_.resize(int8_choice_.size());
  train(micro_batches, target_weight);
  discard_gradient();
  return std::exchange(errors_, {});
}

StageTotals Stage::train(std::span<const MicroBatch> micro_batches, float target_weight) {
  run(one_forward_one_backward(layout_.stages, static_cast<int>(micro_batches.size()), layout_.chunks), micro_batches,
      {{true, true}, target_weight});
  note_progress("summing the gradients");
  const Tensor& gradient = memory_.adapters.gradient();
  if (layout_.replicas > 1) transport_.sum_replicas(gradient);
  if (layout_.replica_of(rank_) == 0)
    backend_.accumulate(gradient, Summand::squares, memory_.totals.column_range(1, 1));
  return collect_totals();
}

void Stage::for_each_linear(const std::function<void(const Linear&)>& visit) const {
  for (const RangeMemory& range : memory_.ranges) {
    for (const DecoderLayer& layer : range.layers) {
      for (const Linear* linear : layer.linears()) visit(*linear);
    }
  }
}

void Stage::update(const AdamWStep& for_a, const AdamWStep& for_others) {
  memory_.adapters.update(backend_, for_a, for_others, copy_streams_);
  adopt_adapter(false);
}

void Stage::adopt_adapter(bool is_new) {
  for_each_linear([&](const Linear& linear) {
    linear.refresh_gains(backend_, memory_.scratch.product.dequantized);
    if (!is_new) return;
    linear.reset_magnitudes(backend_);
    linear.refresh_gains(backend_, memory_.scratch.product.dequantized);
  });
}

void Stage::run_forward_only(std::span<const MicroBatch> micro_batches, const Task& task) {
  run(forward_only(layout_.stages, static_cast<int>(micro_batches.size()), layout_.chunks), micro_batches, task);
}

double Stage::evaluate(std::span<const MicroBatch> micro_batches, PassKind kind) {
  run_forward_only(micro_batches, {kind});
  return collect_totals().loss;
}

std::vector<double> Stage::score(std::span<const MicroBatch> micro_batches, int64_t examples, PassKind kind) {
  std::vector<double> losses(examples);
  run_forward_only(micro_batches, {kind, {}, losses});
  collect_totals();
  return losses;
}

std::vector<float> Stage::predict(const Continuation& continuation) {
  const std::array micro_batches{pack_continuation(continuation.tokens, continuation.first_position, layout_)};
  run_forward_only(micro_batches, {{false, continuation.adapted}, {}, {}, &continuation});
  backend_.finish();
  return std::exchange(logits_, {});
}

std::vector<TimedPass> Stage::time_passes(const std::function<void()>& step) {
  const Timestamp start = backend_.stamp();
  const std::vector<TimedAction>& timeline = timeline_.emplace();
  step();
  backend_.finish();
  std::vector<TimedPass> passes;
  passes.reserve(timeline.size());
  for (const auto& [action, begin, end] : timeline)
    passes.push_back({action.label(), begin() - start(), end() - start()});
  timeline_.reset();
  return passes;
}

StageTotals Stage::collect_totals() {
  std::array<double, 2> totals{};
  backend_.download(memory_.totals, totals.data());
  backend_.zero(memory_.totals);
  return {totals[0], totals[1], stop_requested()};
}

void Stage::run(const Schedule& schedule, std::span<const MicroBatch> micro_batches, const Task& task) {
  check_schedule(schedule);
  for (const Action& action : schedule[layout_.stage_of(rank_)]) {
    note_progress(fmt::format("at \"{}\" in the schedule", action.label()));
    perform(action, {ranges_.at(action.range), micro_batches[action.micro_batch], action.micro_batch, task});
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
  std::vector transfer_buffers{&range.inputs[work.number]};
  if (is_forward) transfer_buffers.push_back(&range.outputs[work.number]);
  if (!is_forward || ends_model(range)) transfer_buffers.push_back(&range.gradients[work.number]);

  for (TransferBuffer* transfer_buffer : transfer_buffers) transfer_buffer->acquire();
  backend_.name_range(action.label());
  if (timeline_) timeline_->push_back({action, backend_.stamp(), {}});
  is_forward ? forward(work, range.memory.layers.size()) : backward(work, range.memory.layers.size());
  if (timeline_) timeline_->back().end = backend_.stamp();
  backend_.name_range("");
  for (TransferBuffer* transfer_buffer : transfer_buffers) transfer_buffer->release();
}

}  // namespace pptrain
