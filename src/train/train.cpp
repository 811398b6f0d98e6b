#include "pptrain/train/train.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/stop.hpp"
#include "rank_views.hpp"
#include "run.hpp"

namespace pptrain {
namespace {

void start(World& world, LoadedModel& model, Run& run) {
  if (run.needs_weights()) {
    PlanRequest request = model.request(run.shape().workload);
    run.keep_arithmetic(request);
    run.fill_adapter(model.load(request, [&](WeightSource& weights) { run.settle_tokens(weights); }));
  }
  note_progress("waiting for the other ranks to load");
  world.barrier();
  take_charge_of_stopping();
  run.open_folder();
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
  // In the order in which a job should fail: what is quick to check comes before the weights.
  auto folder = world.is_root() ? std::make_unique<RunFolder>(config) : nullptr;
  LoadedModel model(world, config);
  Run run(world, config, std::move(folder), model);
  world.guard([&] {
    start(world, model, run);
    train_alone(world, model, run);
    if (world.is_root()) conclude(config, run);
    note_progress("waiting for rank 0 to finish saving");
    world.barrier();
  });
}

}  // namespace pptrain
