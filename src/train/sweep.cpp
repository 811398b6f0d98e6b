#include "sweep.hpp"

#include <iostream>

#include "pptrain/base/error.hpp"
#include "pptrain/run/sweep_report.hpp"
#include "pptrain/schedule/sweep_schedule.hpp"
#include "rank_views.hpp"

namespace pptrain {
namespace {

/// Runs count in the order of their [[sweep]] tables, as do the stage's adapters.
class Sweep {
 public:
  Sweep(World& world, const Config& config, LoadedModel& model, std::deque<Run>& runs)
      : world_(world), config_(config), model_(model), runs_(runs), steps_(runs.size()), is_closed_(runs.size()) {
    if (world.is_root()) open_report();
  }

  void train() {
    schedule_.emplace(model_.layout().stages, model_.plan().stagger);
    for (int64_t turn = 0; begin_steps(); ++turn) {
      // The second part is the first that starts with a full pipeline.
      if (turn < 2) {
        std::vector<RankView> ranks = observe(world_, model_, [&] { advance(false); });
        if (report_) report_->show_ranks(std::move(ranks));
      } else {
        advance(false);
      }
    }
    for (Run& run : runs_) run.save_if_changed();
  }

  /// On rank 0.
  void conclude() {
    bar_.reset();
    if (tokens_ > 0) log_throughput(tokens_, clock_.seconds());
    // Closing one may end the job, if its copy fails.
    for (Run& run : runs_) run.wait_for_disk();
    for (size_t index = 0; index < runs_.size(); ++index) close(index);
    if (!std::ranges::all_of(runs_, [](const Run& run) { return run.is_finished() || run.has_diverged(); })) {
      report_->end(RunState::stopped, "");
      throw Stopped("each run of the sweep is saved. The same command continues");
    }
    std::cout << report_->table() << std::flush;
    if (std::ranges::all_of(runs_, &Run::has_diverged))
      fail("every run of the sweep has diverged, as the warnings say");
    report_->end(RunState::finished, "");
    log("The adapters are in {}, and {} compares them", (config_.output_dir / "NAME/adapter").string(),
        (config_.output_dir / report_name).string());
  }

 private:
  void open_report() {
    std::vector<int64_t> steps;
    for (const Run& run : runs_) {
      steps.push_back(run.shape().steps);
      all_steps_ += run.shape().steps;
    }
    const std::string split = std::ranges::all_of(runs_, &Run::is_finished) ? "" : "\n" + model_.plan().summary();
    report_ = std::make_shared<SweepReport>(config_, steps, config_.model.path + split);
    world_.on_failure([report = report_](const std::string& message) { report->end(RunState::failed, message); });
  }

  bool is_stopping() const { return std::ranges::any_of(runs_, &Run::is_stopping); }

  /// For each run that is not in the pipeline. Returns false once nothing is left to do.
  bool begin_steps() {
    const auto waits_for_drain = [&](const Run& run) {
      return !schedule_->is_under_way(run.index()) && run.needs_empty_pipeline();
    };
    if (is_stopping() || std::ranges::any_of(runs_, waits_for_drain)) advance(true);
    for (Run& run : runs_) {
      if (!schedule_->is_under_way(run.index()) && !is_stopping()) run.between_steps();
      if (run.is_finished()) run.save_if_changed();
      if (report_ && run.has_diverged()) close(run.index());
    }
    if (report_) show_progress();
    if (is_stopping()) return false;
    for (Run& run : runs_) {
      if (schedule_->is_under_way(run.index()) || !run.wants_step()) continue;
      const TrainingStep& step = steps_[run.index()] = run.begin_step();
      schedule_->add_step(run.index(), static_cast<int>(step.micro_batches.size()), run.most_micro_batches());
    }
    return !schedule_->is_empty();
  }

  /// Runs the schedule's next part, and ends the steps that have left the pipeline.
  void advance(bool drain) {
    const Schedule part = schedule_->next_part(drain);
    checker_.check(part);
    model_.stage().train_part(part, [&](int micro_batch) {
      const SweepSchedule::Step& place = schedule_->step_of(micro_batch);
      const TrainingStep& step = steps_[place.adapter];
      return TrainedMicroBatch{step.micro_batches[micro_batch - place.first], step.options, step.target_weight};
    });
    for (const SweepSchedule::Step& step : schedule_->take_finished()) {
      checker_.check_finished(step);
      tokens_ += runs_[step.adapter].end_step(model_.stage().end_step(step.adapter));
    }
  }

  void show_progress() {
    int64_t done = 0;
    for (const Run& run : runs_) {
      done += run.has_diverged() ? run.shape().steps : run.step();
      if (!is_closed_[run.index()]) report_->follow(run.index(), run.metrics_rows(), RunState::running);
    }
    if (!bar_) bar_.emplace("Training", all_steps_, done);
    if (tokens_ == 0) return;
    bar_->update(done, fmt::format("step {}/{} of all runs  {:.0f} tokens/s", done, all_steps_,
                                   static_cast<double>(tokens_) / clock_.seconds()));
  }

  void close(size_t index) {
    if (std::exchange(is_closed_[index], 1) != 0) return;
    Run& run = runs_[index];
    report_->follow(index, run.metrics_rows(), run.final_state());
    if (const std::string alert = run.close(); !alert.empty())
      log("pptrain: warning: {}{}", log_prefix(config_.sweep[index]), alert);
  }

  World& world_;
  const Config& config_;
  LoadedModel& model_;
  std::deque<Run>& runs_;
  std::optional<SweepSchedule> schedule_;
  SweepChecker checker_;
  std::vector<TrainingStep> steps_;  ///< by run, while they are under way

  // What rank 0 shows.
  std::shared_ptr<SweepReport> report_;
  std::optional<ProgressBar> bar_;
  std::vector<uint8_t> is_closed_;
  int64_t all_steps_ = 0;
  int64_t tokens_ = 0;
  Stopwatch clock_;
};

}  // namespace

void train_sweep(World& world, const Config& config, LoadedModel& model, std::deque<Run>& runs) {
  Sweep sweep(world, config, model, runs);
  if (!std::ranges::all_of(runs, &Run::is_finished)) sweep.train();
  if (world.is_root()) sweep.conclude();
}

}  // namespace pptrain
