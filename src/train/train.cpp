#include "pptrain/train/train.hpp"

#include <deque>

#include "adapter_companions.hpp"
#include "int8_calibration.hpp"
#include "non_finite.hpp"
#include "objective.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/run/identity.hpp"
#include "pptrain/run/run_folder.hpp"
#include "pptrain/train/optimizer.hpp"
#include "rank_views.hpp"
#include "untrained_tokens.hpp"

namespace pptrain {
namespace {

constexpr const char* reference_key = "DPO's reference";

/// Its members are built in the order in which a job should fail: what is quick to check comes before the weights.
class Trainer {
 public:
  Trainer(World& world, const Config& config)
      : world_(world),
        config_(config),
        folder_(world.is_root() ? std::make_unique<RunFolder>(config) : nullptr),
        model_(world, config),
        batches_(world, config, model_.files(), model_.setup().spec.vocabulary,
                 folder_ ? folder_->stored_identity() : Identity()),
        objective_(world, config, model_, batches_) {}

  void run() {
    resume();
    for (int64_t turn = 0; !stopping_; ++turn) {
      const bool improved = evaluation_is_due() && evaluate();
      if (stopping_ || is_finished()) break;
      if (improved || save_is_due()) save();
      // The report shows the first step's timeline early on, and then the second's, which is more typical.
      turn < 2 ? observe_step() : train_step();
    }
    if (unsaved_) save();
    if (folder_) close();
  }

 private:
  const RunShape& run_shape() const { return batches_.run_shape(); }

  bool evaluation_is_due() const {
    return run_shape().eval_batches > 0 && progress_.evaluated_step < progress_.step &&
           (progress_.step % run_shape().eval_every == 0 || progress_.step == run_shape().steps);
  }
  bool is_finished() const { return progress_.step == run_shape().steps && !evaluation_is_due(); }
  bool save_is_due() const {
    const std::optional<int64_t> every = config_.checkpoint.every_steps;
    return unsaved_ && (due_by_clock_ || (every && progress_.step % *every == 0));
  }

  /// From the newest checkpoint, or else from step 0.
  void resume() {
    bool same_revision = false;
    if (folder_) {
      Identity identity = identity_of(config_, model_.files(), model_.setup());
      identity.merge(model_.starting_adapter().identity());
      identity.merge(Identity(batches_.identity()));
      if (const auto& date = batches_.dataset().template_date) identity[template_date_key] = *date;
      const Identity stored = folder_->stored_identity();  // a run keeps the reference that it began with
      start_is_reference_ =
          run_shape().pairs && starts_from_reference(config_) && (stored.empty() || stored.contains(reference_key));
      if (start_is_reference_) identity[reference_key] = "lora.init_from";
      usage_.emplace(batches_.dataset(), model_.files(), model_.setup().spec.vocabulary);
      progress_ = folder_->find_start(identity, model_.setup(), run_shape().steps, run_shape().eval_batches > 0);
      progress_.curve = folder_->resumed()
                            ? lengthened(config_.optimizer, progress_.curve, progress_.step, run_shape().steps)
                            : new_curve(config_.optimizer, run_shape().steps);
      if (folder_->resumed()) int8_choice_ = folder_->resumed()->record().int8_choice;
      same_revision = folder_->resumed() && shares_revision(folder_->resumed()->record().identity, identity);
    }
    world_.broadcast(progress_);
    world_.broadcast(int8_choice_);
    world_.broadcast(same_revision);
    world_.broadcast(start_is_reference_);
    // Without a revision, only reading the weights shows that a finished run is this one.
    if (!is_finished() || !same_revision) load();
    if (!is_finished()) fill_adapter();
    if (!is_finished() && model_.layout().int8_matmul) calibrate_int8();
    note_progress("waiting for the other ranks to load");
    world_.barrier();
    take_charge_of_stopping();
    if (folder_) open_folder();
  }

  void open_folder() {
    if (is_finished()) {
      log("This run is already finished, after {} steps", progress_.step);
    } else if (progress_.step > 0) {
      log("Resuming after step {}, from {}", progress_.step,
          (config_.output_dir / "checkpoints" / checkpoint_name(progress_.step)).string());
    }
    folder_->open(adapter_companions(model_.files(), model_.setup(), batches_.dataset(), *usage_), model_.setup(),
                  run_shape().steps);
    if (is_finished() && Watching::shows_finished(config_.output_dir)) return;
    const std::string split = is_finished() ? "" : "\n" + model_.plan().summary();
    world_.on_failure(
        [watching = folder_->metrics().watch({config_.output_dir, config_.model.path + split, run_shape().steps})](
            const std::string& message) { watching->end(RunState::failed, message); });
  }

  void load() {
    PlanRequest request = model_.request(run_shape().workload);
    if (progress_.step > 0) {
      request.int8_matmul = !int8_choice_.empty();
      request.int8_head = has_int8_head(request.model.spec.tensors, int8_choice_);
    }
    const Identity tensors = model_.load(request, [&](WeightSource& weights) {
      check_tokens_are_trained(world_, model_, weights, usage_,
                               !config_.lora.needs_trained_tokens || progress_.step > 0);
    });
    if (folder_) folder_->add_identity(tensors);
  }

  void fill_adapter() {
    note_progress("loading the adapter");
    if (progress_.step == 0 || start_is_reference_) model_.starting_adapter().write_to(model_.exchange());
    if (start_is_reference_) objective_.freeze_reference();
    if (progress_.step == 0) return;
    for (const StatePart part : trained_parts) {
      model_.exchange().scatter(
          part, [&](const AdapterTensor& tensor) { return folder_->resumed()->read(part, tensor.shape); });
    }
    model_.stage().refresh_adapter();
  }

  void calibrate_int8() {
    if (int8_choice_.empty())
      int8_choice_ = choose_int8_matmuls(world_, model_, batches_.for_step(1), run_shape().workload.longest_example);
    int8_share_ = int8_share_of(model_.setup().spec.tensors, int8_choice_);
  }

  /// Adds up the ranks' totals. The same sum carries the requests to stop and to save, so that all ranks agree.
  StageTotals agree_on(const StageTotals& own) {
    std::array<double, 5> sums{own.loss, own.gradient_squares, own.abandoned ? 1.0 : 0.0, stop_requested() ? 1.0 : 0.0,
                               folder_ && folder_->save_is_due() ? 1.0 : 0.0};
    world_.sum(sums);
    stopping_ = sums[3] > 0;
    due_by_clock_ = sums[4] > 0;
    return {sums[0], sums[1], sums[2] > 0};
  }

  /// Each step is fetched once, in order. One that overflows runs again, so it stays until it has ended.
  const StepBatch& batch_for(int64_t step) {
    while (!fetched_.empty() && fetched_.front().step <= progress_.step) fetched_.pop_front();
    if (fetched_.empty() || fetched_.back().step < step) {
      Examples examples = batches_.for_step(step);
      auto micro_batches =
          pack(examples, model_.layout(), model_.replica(), random_key(config_.train.seed, "dropout").with(step));
      fetched_.push_back({step, std::move(examples), std::move(micro_batches)});
    }
    return fetched_[step - fetched_.front().step];
  }

  void train_step() {
    const int64_t step = progress_.step + 1;
    if (folder_) folder_->metrics().show_progress(progress_.step);
    const Stopwatch clock;
    const Examples& batch = batch_for(step).examples;
    const NextStep next_step = [&]() -> std::span<const MicroBatch> {
      if (step == run_shape().steps) return {};
      return batch_for(step + 1).micro_batches;
    };
    const auto loss_count = static_cast<double>(objective_.loss_count_of(batch));
    const bool scaled = model_.layout().precision == DType::f16;
    const double weight = scaled ? progress_.loss_scale.factor : 1 / loss_count;
    const StageTotals totals = agree_on(objective_.train(batch_for(step), weight, int8_choice_, next_step));
    if (totals.abandoned) return;
    const double loss = totals.loss / loss_count;
    const double unscale = scaled ? 1 / (weight * loss_count) : 1;
    const double norm = std::sqrt(totals.gradient_squares) * unscale;
    // The step then runs again, so that an overflow costs no data.
    if (scaled && std::isfinite(loss) && !std::isfinite(norm) && lower_after_overflow(progress_.loss_scale))
      return model_.stage().discard_gradient();
    if (scaled) note_step_without_overflow(progress_.loss_scale);
    if (!std::isfinite(loss) || !std::isfinite(norm)) {
      save_and_fail(fmt::format("the {} at step {} is not finite. {}", std::isfinite(loss) ? "gradient" : "loss", step,
                                explain_non_finite(world_, model_, batches_, batch)));
    }
    const double rate = learning_rate_at(config_.optimizer, progress_.curve, step);
    model_.stage().update(
        {adamw_step(config_.optimizer, step, rate, norm, unscale),
         adamw_step(config_.optimizer, step, rate * config_.optimizer.loraplus_ratio, norm, unscale)});
    progress_.step = step;
    progress_.examples += batch.size();
    unsaved_ = true;
    if (folder_) folder_->record({step, loss, norm, rate, std::ssize(batch.tokens), clock.seconds(), int8_share_});
  }

  void observe_step() {
    std::vector<RankView> ranks = observe(world_, model_, [&] { train_step(); });
    if (folder_ && !stopping_) folder_->metrics().show_ranks(std::move(ranks));
  }

  /// True if this is the best adapter so far.
  bool evaluate() {
    const int64_t step = progress_.step;
    const std::optional<Evaluation> found = objective_.evaluate();
    stopping_ = !found;
    if (stopping_) return false;
    const double loss = found->loss;
    if (!std::isfinite(loss)) {
      save_and_fail(fmt::format(
          "the evaluation loss at step {} is not finite. {}", step,
          step > 0 ? "Lower optimizer.learning_rate" : "Check the weights of model.path and lora.init_from for NaN"));
    }
    if (folder_) folder_->metrics().record_evaluation(step, loss, found->by_set);
    progress_.evaluated_step = step;
    unsaved_ = step > 0;
    if (step == 0 || (progress_.best_step > 0 && loss >= progress_.best_loss)) return false;
    progress_.best_step = step;
    progress_.best_loss = loss;
    return true;
  }

  void save(bool keep_old = false) {
    if (folder_) folder_->begin_saving(progress_, int8_choice_, keep_old);
    note_progress("saving a checkpoint");
    for (const StatePart part : trained_parts) {
      model_.exchange().gather(part, [&](std::vector<float> values) { folder_->saver().add(std::move(values)); });
    }
    unsaved_ = false;
  }

  void close() {
    const std::string regression =
        is_finished() ? folder_->metrics().regression_from(config_.lora.init_from ? "lora.init_from" : "none") : "";
    folder_->close(is_finished() ? RunState::finished : RunState::stopped, regression);
    folder_.reset();
    if (!is_finished() && progress_.step == 0) throw Stopped(std::string(nothing_to_save));
    if (!is_finished())
      throw Stopped(
          fmt::format("step {} of {} is saved. The same command continues", progress_.step, run_shape().steps));
    log("The adapter is in {}", (config_.output_dir / "adapter").string());
    if (!regression.empty()) log("pptrain: warning: {}", regression);
  }

  /// The last step's update may be what went wrong, so the checkpoints before it stay.
  void save_and_fail(const std::string& fault) {
    if (unsaved_) save(true);
    if (!folder_) return world_.barrier();  // until rank 0 ends the job
    folder_->saver().wait();
    fail(
        "{}{}{}", fault,
        model_.layout().precision == DType::f16 ? ". Some models, such as Gemma 3, overflow in fp16 and need bf16" : "",
        progress_.step == 0
            ? ""
            : fmt::format(". Step {} is saved, and lora.init_from = \"{}\" goes on from there in a new output_dir",
                          progress_.step, (config_.output_dir / "adapter").string()));
  }

  World& world_;
  const Config& config_;
  std::unique_ptr<RunFolder> folder_;
  LoadedModel model_;
  Batches batches_;
  Objective objective_;
  Progress progress_;
  std::deque<StepBatch> fetched_;
  std::optional<TokenUsage> usage_;
  bool start_is_reference_ = false;
  Int8Choice int8_choice_;
  std::optional<double> int8_share_;
  bool unsaved_ = false;
  bool due_by_clock_ = false;
  bool stopping_ = false;
};

}  // namespace

void train(World& world, const Config& config) {
  Trainer trainer(world, config);
  world.guard([&] {
    trainer.run();
    note_progress("waiting for rank 0 to finish saving");
    world.barrier();
  });
}

}  // namespace pptrain
