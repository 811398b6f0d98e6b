#include "pptrain/pipeline/stage.hpp"

#include <algorithm>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/stop.hpp"

namespace pptrain {

namespace {

Arenas allocate_arenas(const Arenas& counted, Backend& backend, std::vector<DeviceMemory>& allocations) {
  Arenas arenas;
  arenas.device =
      Arena(std::span(allocations.emplace_back(backend.allocate(counted.device.used())).get(), counted.device.used()));
  if (const int64_t bytes = counted.host.used()) {
    arenas.host = Arena(std::span(allocations.emplace_back(backend.allocate_pinned(bytes)).get(), bytes));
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

Stage::Stage(ModelSetup model, const Layout& layout, int rank, Backend& backend, Transport& transport)
    : model_(std::move(model)),
      layout_(layout),
      rank_(rank),
      backend_(backend),
      transport_(transport),
      arenas_(allocate_arenas(count_stage_memory(model_, layout, layout.stage_of(rank)), backend, allocations_)),
      memory_(placement_for(model_, layout, layout.memory_options[layout.stage_of(rank)], arenas_), layout,
              layout.stage_of(rank)),
      copy_streams_{backend.make_copy_stream(), backend.make_copy_stream()},
      weight_stream_(backend, memory_.streamed_layers) {
  for (const RangeMemory& range : memory_.ranges) {
    ranges_.emplace(range.index,
                    Range{range, {transport, range.inputs}, {transport, range.outputs}, {transport, range.gradients}});
  }
}

void Stage::load(WeightSource& source) {
  const Loader loader{backend_, source, model_.spec, memory_.scratch.linear.matmul.dequantized};
  for (const RangeMemory& range : memory_.ranges) {
    std::optional<ProgressBar> bar;
    if (rank_ == 0) bar.emplace("Loading", std::ssize(range.layers));
    for (const DecoderLayer& layer : range.layers) {
      note_progress(fmt::format("loading layer {}", layer.index()));
      layer.load(loader);
      weight_stream_.store(layer.index());
      if (bar) bar->update(layer.index() + 1 - range.layers[0].index(), fmt::format("layer {}", layer.index()));
    }
  }
  note_progress("loading the embedding or the head");
  if (ranges_.contains(0)) embedding_.emplace(source, model_.spec);
  if (memory_.head) memory_.head->load(loader);
  memory_.scratch.rope_tables.fill(backend_);
  for (const Adapter& each : memory_.adapters) each.clear(backend_);
  backend_.zero(memory_.scratch.totals);
  for (const Adapter& each : memory_.adapters) {
    if (layout_.device == DeviceKind::cuda) warm_up(each);
  }
  backend_.finish();
}

void Stage::for_each_dora_linear(size_t index, const std::function<void(const Linear&)>& visit) {
  if (!model_.adapters()[index].dora) return;
  for (const RangeMemory& range : memory_.ranges) {
    for (const DecoderLayer& layer : range.layers) {
      weight_stream_.await(layer.index(), Direction::forward);
      for (const Linear* linear : layer.linears()) visit(*linear);
    }
  }
}

void Stage::refresh_adapter(size_t index) {
  for_each_dora_linear(index, [&](const Linear& linear) {
    linear.refresh_gains(backend_, adapter(index), memory_.scratch.linear.matmul.dequantized);
  });
}

void Stage::start_adapter(size_t index) {
  refresh_adapter(index);
  for_each_dora_linear(index, [&](const Linear& linear) { linear.reset_magnitudes(backend_, adapter(index)); });
  refresh_adapter(index);
}

StageTotals Stage::train(std::span<const MicroBatch> micro_batches, const PassOptions& options, float target_weight,
                         const NextStep& next_step) {
  run(micro_batches, {options, Training{target_weight}});
  add_gradient_squares(*options.adapter);
  if (next_step) embed_early(next_step());
  return collect_totals(options.adapter);
}

void Stage::train_part(const Schedule& part, const std::function<TrainedMicroBatch(int)>& micro_batch) {
  expect(layout_.chunks == 1, "a sweep without interleaving");
  run_actions(part, [&](const Action& action) {
    const auto [tokens, options, target_weight] = micro_batch(action.micro_batch);
    const Task task{options, Training{target_weight}};
    perform(action, {ranges_.at(action.range), tokens, action.micro_batch, task});
  });
  // The ranks meet next, so no receive may be left open.
  for (const auto& [index, range] : ranges_) range.inputs.acquire_all();
}

StageTotals Stage::end_step(size_t index) {
  add_gradient_squares(adapter(index));
  return collect_totals(&adapter(index));
}

void Stage::add_gradient_squares(const Adapter& trained) {
  note_progress("summing the gradients");
  const Tensor& gradient = trained.parameters().gradient();
  if (gradient.empty()) return;
  if (layout_.replicas > 1) transport_.sum_replicas(gradient);
  if (layout_.replica_of(rank_) == 0)
    backend_.accumulate(gradient, Summand::squares, totals_of(&trained).column_range(1, 1));
}

void Stage::update(const OptimizerSteps& steps, size_t index) {
  adapter(index).parameters().start_update(backend_, steps);
  // The first stage can compute while an offloaded update goes on. The others would only be waiting for it.
  if (ranges_.contains(0) && !model_.adapters()[index].dora) return;
  adapter(index).parameters().finish_update();
  refresh_adapter(index);
}

std::vector<double> Stage::calibrate_int8(std::span<const MicroBatch> micro_batches, float target_weight,
                                          size_t index) {
  const Int8Choice all = all_in_int8(model_.spec.tensors);
  std::vector<double> errors(all.size());
  run(micro_batches,
      {{.adapter = &adapter(index), .dropout = true, .int8_choice = all}, Training{target_weight, errors}});
  collect_totals(&adapter(index));
  discard_gradient(index);
  return errors;
}

double Stage::evaluate(std::span<const MicroBatch> micro_batches, const PassOptions& options) {
  run(micro_batches, {options, Scoring{}});
  return collect_totals(options.adapter).loss;
}

std::vector<double> Stage::score(std::span<const MicroBatch> micro_batches, int64_t examples,
                                 const PassOptions& options) {
  std::vector<double> losses(examples);
  run(micro_batches, {options, Scoring{losses}});
  collect_totals(options.adapter);
  return losses;
}

Costs Stage::cost(const CostBasis& basis, bool with_recomputation) const {
  Costs costs = memory_.head ? memory_.head->cost(basis) : Costs{};
  for (const RangeMemory& range : memory_.ranges) {
    for (const DecoderLayer& layer : range.layers) {
      const BlockCost own = layer.cost(basis);
      costs += own.forward + own.backward;
      if (with_recomputation && layer.policy() != RecomputePolicy::keep) costs += own.recompute;
    }
  }
  return costs;
}

StageTotals Stage::collect_totals(const Adapter* applied) {
  std::array<double, 2> totals{};
  backend_.download(totals_of(applied), totals.data());
  backend_.zero(totals_of(applied));
  return {totals[0], totals[1], stop_requested()};
}

void Stage::run(std::span<const MicroBatch> micro_batches, const Task& task) {
  const auto count = static_cast<int>(micro_batches.size());
  const Schedule schedule = std::holds_alternative<Training>(task.goal)
                                ? one_forward_one_backward(layout_.stages, count, layout_.chunks)
                                : forward_only(layout_.stages, count, layout_.chunks);
  check_schedule(schedule);
  run_actions(schedule, [&](const Action& action) {
    perform(action, {ranges_.at(action.range), micro_batches[action.micro_batch], action.micro_batch, task});
  });
}

void Stage::run_actions(const Schedule& schedule, const std::function<void(const Action&)>& run_one) {
  for (const Action& action : schedule[layout_.stage_of(rank_)]) {
    note_progress(fmt::format("at \"{}\" in the schedule", action.label()));
    run_one(action);
  }
  for (const auto& [index, range] : ranges_) {
    range.outputs.acquire_all();
    range.gradients.acquire_all();
  }
  // A stop may have cut the forward passes short.
  for (const Adapter& each : memory_.adapters) each.parameters().finish_update();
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
  std::vector buffers{&range.inputs[work.number]};
  if (is_forward) buffers.push_back(&range.outputs[work.number]);
  if (!is_forward || ends_model(range)) buffers.push_back(&range.gradients[work.number]);

  for (TransferBuffer* buffer : buffers) buffer->acquire();
  const PassScope scope(backend_, action.label());
  is_forward ? forward(work) : backward(work);
  for (TransferBuffer* buffer : buffers) buffer->release();
}

}  // namespace pptrain
