#pragma once

#include <deque>

#include "objective.hpp"
#include "pptrain/run/run_folder.hpp"
#include "trained_tokens.hpp"

namespace pptrain {

/// One adapter on its way from a checkpoint to its last step: its data, its objective, its progress and its folder.
/// Whoever owns it runs its steps through the pipeline. All ranks make each call.
class Run {
 public:
  /// Reads the data and finds the newest checkpoint. Only rank 0 has a `folder`. `earlier` is the run before
  /// this one in a sweep, whose data it shares where it can.
  Run(World& world, const Config& config, std::unique_ptr<RunFolder> folder, LoadedModel& model, const Run* earlier);

  size_t index() const { return model_.index(); }
  int64_t step() const { return progress_.step; }
  const RunShape& shape() const { return batches_.run_shape(); }
  bool is_finished() const { return progress_.step == shape().steps && !evaluation_is_due(); }
  bool has_diverged() const { return has_diverged_; }
  /// A signal has come, and all ranks know of it.
  bool is_stopping() const { return stopping_; }
  bool wants_step() const { return progress_.step < shape().steps && !has_diverged_ && !stopping_; }
  /// For `between_steps` or `begin_step`, which then run passes of their own.
  bool needs_empty_pipeline() const;
  RunState final_state() const;
  /// On rank 0, until it is closed.
  std::string_view metrics_rows() const { return folder_->metrics().rows(); }
  /// On rank 0: why it diverged, and the remedy.
  const std::string& fault() const { return fault_; }

  // Start-up, in this order.
  /// Without a revision, only reading the weights shows that a finished run is this one.
  bool needs_weights() const { return !is_finished() || !same_revision_; }
  /// A run that has begun keeps its arithmetic.
  void keep_arithmetic(PlanRequest& request) const;
  void settle_tokens(WeightSource& weights) { tokens_.settle(weights, usage_); }
  /// With the digests of the frozen weights, once they are loaded.
  void fill_adapter(const Identity& tensors);
  /// Returns its report, on rank 0 and unless that is finished.
  std::shared_ptr<Watching> open_folder();

  /// Evaluates and saves, as far as that is due.
  void between_steps();
  TrainingStep begin_step();
  /// Of any replica, in the step that has begun.
  int most_micro_batches();
  /// The micro-batches of the step after the one that has begun.
  std::span<const MicroBatch> next_micro_batches();
  /// Updates the adapter, unless the step was abandoned, overflowed or diverged. Returns the tokens trained.
  int64_t end_step(const StageTotals& own);
  void show_ranks(std::vector<RankView> ranks);

  void save_if_changed();
  // These are for rank 0.
  void wait_for_disk();
  /// Returns its fault, or a warning if the adapter is worse than at the start.
  std::string close();
  /// Ends the job, for a run that a signal has stopped.
  [[noreturn]] void report_stop() const;

 private:
  bool evaluation_is_due() const;
  bool save_is_due() const;
  void find_start();
  StageTotals agree_on(const StageTotals& own);
  StepBatch& batch_for(int64_t step);
  bool scales_loss() const { return model_.layout().precision == DType::f16; }
  int64_t update(double gradient_norm, double unscale, double loss);
  /// True if this is the best adapter so far.
  bool evaluate();
  void save(bool keep_old = false);
  void give_up(const std::string& cause);

  World& world_;
  const Config& config_;
  std::unique_ptr<RunFolder> folder_;
  LoadedModel& model_;
  Batches batches_;
  TrainedTokens tokens_;
  Objective objective_;
  OptimizerSettings optimizer_;  ///< with its rate settled
  Progress progress_;
  std::deque<StepBatch> fetched_;
  std::optional<TokenUsage> usage_;
  bool same_revision_ = false;
  bool start_is_reference_ = false;
  Int8Choice int8_choice_;
  std::optional<double> int8_share_;
  Stopwatch step_clock_;
  bool unsaved_ = false;
  bool due_by_clock_ = false;
  bool stopping_ = false;
  const char* not_finite_ = nullptr;  ///< what the last step found so, until that is explained
  bool has_diverged_ = false;
  std::string fault_;
};

}  // namespace pptrain
