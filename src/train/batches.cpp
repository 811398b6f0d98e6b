#include "batches.hpp"

#include <algorithm>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/data/report.hpp"
#include "pptrain/run/data_commits.hpp"
#include "pptrain/run/run_folder.hpp"
#include "settled_config.hpp"

namespace pptrain {
namespace {

// Large enough to fill any pipeline, and small enough to send.
constexpr int64_t eval_batch_tokens = 1 << 20;

RunShape run_shape_of(const Dataset& data, const StepPlan& steps, const Config& config, int64_t eval_batches) {
  const int64_t eval_tokens = data.eval.token_count();
  const int64_t affordable = std::max(divide_up(steps.steps(), 10), divide_up(5 * eval_tokens, steps.most_tokens()));
  return {steps.steps(),
          config.train.eval_every.value_or(affordable),
          eval_batches,
          workload_of(data, steps.most_tokens(), config.train.max_length),
          data.has_pairs(),
          steps.epoch_examples() * (data.has_pairs() ? 2 : 1),
          config.optimizer.learning_rate.value()};
}

std::shared_ptr<const Dataset> read_dataset(const Config& config, ModelFiles& files, int vocabulary,
                                            const Identity& stored, DataUse use) {
  try {
    const auto date = stored.find(template_date_key);
    return std::make_shared<const Dataset>(
        load_dataset(config, files, vocabulary, date == stored.end() ? std::nullopt : std::optional(date->second), use,
                     use == DataUse::training ? stored : stored_data_commits(config)));
  } catch (const Refusal& refusal) {
    refuse("{}{}", refusal.what(), legacy_reading_advice(stored, config));
  }
}

}  // namespace

Batches::Batches(const World& world, const Config& config, ModelFiles& files, int vocabulary, const StoredRun& stored,
                 DataUse use, const Batches* earlier)
    : world_(world) {
  note_progress("waiting for the data");
  if (world.is_root()) {
    const bool shares = earlier && earlier->has_data_for(config, stored.identity);
    dataset_ = shares ? earlier->dataset_ : read_dataset(config, files, vocabulary, stored.identity, use);
    plan_evaluation();
    settled_ = settle_automatic_values(config, *dataset_, read_model_spec(config_json_of(files)), stored);
    run_shape_ = run_shape_of(*dataset_, steps_.emplace(dataset_->train, settled_.train, dataset_->mixture()), settled_,
                              std::ssize(eval_batches_));
    if (!shares) log_line(summarize(*dataset_));
    if (use == DataUse::training) {
      log("{}Steps: {}, of up to {} tokens, {}at a peak rate of {}", log_prefix(config), run_shape_.steps,
          run_shape_.workload.step_tokens,
          settled_.train.steps ? "" : fmt::format("in {} epoch(s), ", steps_->epochs()), run_shape_.learning_rate);
    }
  }
  world.broadcast(run_shape_);
}

bool Batches::has_data_for(const Config& config, const Identity& stored) const {
  const auto holds_out = [](const DataSource& source) { return source.eval_fraction > 0; };
  if (config.train.seed != settled_.train.seed && std::ranges::any_of(config.data, holds_out)) return false;
  // A run that has begun may have read it on another day, or from another commit.
  return stored.empty() ||
         (std::ranges::includes(stored, dataset_->identity) &&
          (!stored.contains(template_date_key) || stored.at(template_date_key) == dataset_->template_date));
}

Examples Batches::for_step(int64_t step) { return shared(steps_ ? steps_->batch(step) : Examples{}); }

Examples Batches::for_evaluation(int64_t index) const {
  if (!world_.is_root()) return shared({});
  return shared(dataset_->eval.range(eval_batches_[index].begin, eval_batches_[index].end));
}

void Batches::plan_evaluation() {
  for (const NamedSet& set : dataset_->sets) {
    const int64_t size = set.eval.end - set.eval.begin;
    const int64_t count =
        std::min(size, divide_up(dataset_->eval.tokens_in(set.eval.begin, set.eval.end), eval_batch_tokens));
    const auto start_of = [&](int64_t batch) { return set.eval.begin + size * batch / count; };
    for (int64_t batch = 0; batch < count; ++batch)
      eval_batches_.push_back({&set, start_of(batch), start_of(batch + 1)});
  }
}

SetLosses Batches::losses_by_set(std::span<const double> batch_losses) const {
  SetLosses losses;
  for (size_t index = 0; index < eval_batches_.size();) {
    const NamedSet& set = *eval_batches_[index].set;
    double sum = 0;
    while (index < eval_batches_.size() && eval_batches_[index].set == &set) sum += batch_losses[index++];
    const int64_t loss_count =
        run_shape_.pairs ? set.eval.end - set.eval.begin : dataset_->eval.targets_in(set.eval.begin, set.eval.end);
    losses.emplace_back(set.name, sum / static_cast<double>(loss_count));
  }
  return losses;
}

Examples Batches::shared(Examples batch) const {
  note_progress("waiting for the next batch");
  world_.broadcast(batch.tokens);
  world_.broadcast(batch.labels);
  world_.broadcast(batch.ends);
  world_.broadcast(batch.ids);
  if (!run_shape_.pairs) return batch;
  Examples halves;
  for (int64_t i = 0; i < batch.size(); ++i) {
    for (const ExampleView& half : halves_of(batch[i])) halves.add(half);
  }
  return halves;
}

}  // namespace pptrain
