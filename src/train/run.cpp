#include "run.hpp"

#include "non_finite.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/stop.hpp"
#include "pptrain/train/optimizer.hpp"

namespace pptrain {

bool Run::evaluation_is_due() const {
  return shape().eval_batches > 0 && progress_.evaluated_step < progress_.step &&
         (progress_.step % shape().eval_every == 0 || progress_.step == shape().steps);
}

bool Run::save_is_due() const {
  const std::optional<int64_t> every = config_.checkpoint.every_steps;
  return unsaved_ && (due_by_clock_ || (every && progress_.step % *every == 0));
}

bool Run::needs_empty_pipeline() const {
  return not_finite_ || (!has_diverged_ && evaluation_is_due()) || (wants_step() && shape().pairs);
}

RunState Run::final_state() const {
  if (has_diverged_) return RunState::failed;
  return is_finished() ? RunState::finished : RunState::stopped;
}

void Run::between_steps() {
  if (const char* what = std::exchange(not_finite_, nullptr)) {
    const int64_t step = progress_.step + 1;
    give_up(fmt::format("the {} at step {} is not finite. {}", what, step,
                        explain_non_finite(world_, model_, batches_, batch_for(step).examples)));
  }
  if (has_diverged_ || stopping_) return;
  const bool improved = evaluation_is_due() && evaluate();
  if (wants_step() && (improved || save_is_due())) save();
}

/// Adds up the ranks' totals. The same sum carries the requests to stop and to save, so that all ranks agree.
StageTotals Run::agree_on(const StageTotals& own) {
  std::array<double, 5> sums{own.loss, own.gradient_squares, own.abandoned ? 1.0 : 0.0, stop_requested() ? 1.0 : 0.0,
                             folder_ && folder_->save_is_due() ? 1.0 : 0.0};
  world_.sum(sums);
  stopping_ = sums[3] > 0;
  due_by_clock_ = sums[4] > 0;
  return {sums[0], sums[1], sums[2] > 0};
}

/// Each step is fetched once, in order. One that overflows runs again, so it stays until it has ended.
StepBatch& Run::batch_for(int64_t step) {
  while (!fetched_.empty() && fetched_.front().step <= progress_.step) fetched_.pop_front();
  if (fetched_.empty() || fetched_.back().step < step) {
    Examples examples = batches_.for_step(step);
    auto micro_batches =
        pack(examples, model_.layout(), model_.replica(), random_key(config_.train.seed, "dropout").with(step));
    fetched_.push_back({step, std::move(examples), std::move(micro_batches)});
  }
  return fetched_[step - fetched_.front().step];
}

TrainingStep Run::begin_step() {
  if (folder_ && config_.name.empty()) folder_->metrics().show_progress(progress_.step);
  step_clock_ = {};
  StepBatch& batch = batch_for(progress_.step + 1);
  const PassOptions options{.adapter = &model_.adapter(), .dropout = true, .int8_choice = int8_choice_};
  objective_.weigh_targets(batch, options);
  const double weight = scales_loss() ? progress_.loss_scale.factor : 1 / objective_.loss_count_of(batch.examples);
  return {batch.micro_batches, options, static_cast<float>(weight)};
}

int Run::most_micro_batches() {
  const StepBatch& batch = batch_for(progress_.step + 1);
  return static_cast<int>(model_.replica() == 0 ? batch.micro_batches.size()
                                                : pack(batch.examples, model_.layout(), 0, {}).size());
}

std::span<const MicroBatch> Run::next_micro_batches() {
  if (progress_.step + 1 == shape().steps) return {};
  return batch_for(progress_.step + 2).micro_batches;
}

int64_t Run::end_step(const StageTotals& own) {
  const StageTotals totals = agree_on({own.loss, own.gradient_squares + model_.sum_tied_gradients(), own.abandoned});
  if (totals.abandoned) return 0;
  const StepBatch& batch = batch_for(progress_.step + 1);
  const double loss_count = objective_.loss_count_of(batch.examples);
  const double loss = (batch.preferences ? batch.preferences->loss : totals.loss) / loss_count;
  const double unscale = scales_loss() ? 1 / (progress_.loss_scale.factor * loss_count) : 1;
  const double norm = std::sqrt(totals.gradient_squares) * unscale;
  // The step then runs again, so that an overflow costs no data.
  if (scales_loss() && std::isfinite(loss) && !std::isfinite(norm) && lower_after_overflow(progress_.loss_scale)) {
    model_.stage().discard_gradient(index());
    return 0;
  }
  if (scales_loss()) note_step_without_overflow(progress_.loss_scale);
  if (std::isfinite(loss) && std::isfinite(norm)) return update(norm, unscale, loss);
  not_finite_ = std::isfinite(loss) ? "gradient" : "loss";
  return 0;
}

int64_t Run::update(double gradient_norm, double unscale, double loss) {
  const int64_t step = progress_.step + 1;
  const StepBatch& batch = batch_for(step);
  const double rate = learning_rate_at(optimizer_, progress_.curve, step);
  model_.stage().update({adamw_step(optimizer_, step, rate, gradient_norm, unscale),
                         adamw_step(optimizer_, step, rate * optimizer_.loraplus_ratio, gradient_norm, unscale)},
                        index());
  progress_.step = step;
  progress_.examples += batch.examples.size();
  unsaved_ = true;
  const int64_t tokens = std::ssize(batch.examples.tokens);
  if (!folder_) return tokens;
  folder_->record({step, loss, gradient_norm, rate, tokens, step_clock_.seconds(),
                   static_cast<double>(progress_.examples) / static_cast<double>(shape().epoch_examples), int8_share_,
                   batch.preferences ? batch.preferences->figures() : Figures()});
  return tokens;
}

void Run::show_ranks(std::vector<RankView> ranks) {
  if (folder_ && !stopping_) folder_->metrics().show_ranks(std::move(ranks));
}

bool Run::evaluate() {
  const int64_t step = progress_.step;
  const std::optional<Evaluation> found = objective_.evaluate();
  stopping_ = !found;
  if (stopping_) return false;
  const double loss = found->loss;
  if (!std::isfinite(loss)) {
    give_up(fmt::format(
        "the evaluation loss at step {} is not finite. {}", step,
        step > 0 ? "Lower optimizer.learning_rate" : "Check the weights of model.path and lora.init_from for NaN"));
    return false;
  }
  if (folder_) folder_->metrics().record_evaluation(step, loss, found->by_set, found->figures);
  progress_.evaluated_step = step;
  unsaved_ = step > 0;
  if (step == 0 || (progress_.best_step > 0 && loss >= progress_.best_loss)) return false;
  progress_.best_step = step;
  progress_.best_loss = loss;
  return true;
}

void Run::save(bool keep_old) {
  if (folder_) folder_->begin_saving({progress_, {}, {}, int8_choice_, objective_.reference_losses()}, keep_old);
  note_progress("saving a checkpoint");
  for (const StatePart part : trained_parts) {
    model_.exchange().gather(part, [&](std::vector<float> values) { folder_->saver().add(std::move(values)); });
  }
  unsaved_ = false;
}

void Run::save_if_changed() {
  if (unsaved_) save();
}

/// The last step's update may be what went wrong, so the checkpoints before it stay.
void Run::give_up(const std::string& cause) {
  has_diverged_ = true;
  if (unsaved_) save(true);
  if (!folder_) return;
  folder_->saver().wait();
  fault_ = cause;
  if (scales_loss()) fault_ += ". Some models, such as Gemma 3, overflow in fp16 and need bf16";
  if (progress_.step == 0) return;
  fault_ += fmt::format(". Step {} is saved, and lora.init_from = \"{}\" goes on from there in a new output_dir",
                        progress_.step, (config_.output_dir / "adapter").string());
}

void Run::wait_for_disk() {
  if (folder_) folder_->saver().wait_for_disk();
}

std::string Run::close() {
  std::string alert =
      is_finished() ? folder_->metrics().regression_from(config_.lora.init_from ? "lora.init_from" : "none") : fault_;
  folder_->close(final_state(), alert);
  folder_.reset();
  return alert;
}

void Run::report_stop() const {
  if (progress_.step == 0) throw Stopped(std::string(nothing_to_save));
  throw Stopped(fmt::format("step {} of {} is saved. The same command continues", progress_.step, shape().steps));
}

}  // namespace pptrain
