#include "pptrain/train/train.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/run/sweep_report.hpp"
#include "rank_views.hpp"
#include "sweep.hpp"

namespace pptrain {
namespace {

/// The runs of a sweep may differ in their seed, and so in the examples that they hold out.
Workload largest_workload(const std::deque<Run>& runs) {
  Workload largest = runs.front().shape().workload;
  for (const Run& run : runs) {
    largest.longest_example = std::max(largest.longest_example, run.shape().workload.longest_example);
    largest.step_tokens = std::max(largest.step_tokens, run.shape().workload.step_tokens);
  }
  return largest;
}

void start(World& world, LoadedModel& model, std::deque<Run>& runs) {
  if (std::ranges::any_of(runs, &Run::needs_weights)) {
    PlanRequest request = model.request(largest_workload(runs));
    for (const Run& run : runs) run.keep_arithmetic(request);
    const Identity tensors = model.load(request, [&](WeightSource& weights) {
      for (Run& run : runs) run.settle_tokens(weights);
    });
    for (Run& run : runs) run.fill_adapter(tensors);
  }
  note_progress("waiting for the other ranks to load");
  world.barrier();
  take_charge_of_stopping();
  for (Run& run : runs) {
    // A run that is closed keeps its own ending.
    world.on_failure([report = std::weak_ptr(run.open_folder())](const std::string& message) {
      if (const auto open = report.lock()) open->end(RunState::failed, message);
    });
  }
}

void train_alone(World& world, LoadedModel& model, Run& run) {
  const auto train_step = [&] {
    const TrainingStep step = run.begin_step();
    run.end_step(model.stage().train(step.micro_batches, step.options, step.target_weight,
                                     [&] { return run.next_micro_batches(); }));
  };
  run.between_steps();
  for (int64_t turn = 0; run.wants_step(); ++turn) {
    // The report shows the first step's timeline early on, and then the second's, which is more typical.
    turn < 2 ? run.show_ranks(observe(world, model, train_step)) : train_step();
    run.between_steps();
  }
  run.save_if_changed();
}

void conclude(const Config& config, Run& run) {
  if (run.has_diverged()) fail("{}", run.fault());
  const std::string regression = run.close();
  if (!run.is_finished()) run.report_stop();
  log("The adapter is in {}", (config.output_dir / "adapter").string());
  if (!regression.empty()) log("pptrain: warning: {}", regression);
}

}  // namespace

void train(World& world, const Config& config) {
  const bool is_sweep = !config.sweep.empty();
  const std::span<const Config> configs = is_sweep ? std::span(config.sweep) : std::span(&config, 1);
  // In the order in which a job should fail: what is quick to check comes before the weights.
  if (is_sweep && world.is_root()) SweepReport::check_folder(config);
  std::vector<std::unique_ptr<RunFolder>> folders;
  for (const Config& own : configs) folders.push_back(world.is_root() ? std::make_unique<RunFolder>(own) : nullptr);
  std::deque<LoadedModel> models;
  models.emplace_back(world, configs[0]);
  for (const Config& own : configs.subspan(1)) models.emplace_back(own, models[0]);
  std::deque<Run> runs;
  for (size_t i = 0; i < configs.size(); ++i)
    runs.emplace_back(world, configs[i], std::move(folders[i]), models[i], i > 0 ? &runs[i - 1] : nullptr);
  world.guard([&] {
    start(world, models[0], runs);
    is_sweep ? train_sweep(world, config, models[0], runs) : train_alone(world, models[0], runs[0]);
    if (!is_sweep && world.is_root()) conclude(config, runs[0]);
    note_progress("waiting for rank 0 to finish saving");
    world.barrier();
  });
}

}  // namespace pptrain
