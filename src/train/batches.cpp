#include "batches.hpp"

#include <algorithm>
#include <numeric>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/log.hpp"

namespace pptrain {
namespace {

// Large enough to fill any pipeline, and small enough to send.
constexpr int64_t eval_batch_tokens = 1 << 20;

Course plan_course(const Dataset& data, const StepPlan& steps, const TrainSettings& settings) {
  const int64_t eval_tokens = std::ssize(data.eval.tokens);
  const int64_t affordable = std::max(divide_up(steps.steps(), 10), divide_up(5 * eval_tokens, steps.most_tokens()));
  return {steps.steps(),
          settings.eval_every.value_or(affordable),
          divide_up(eval_tokens, eval_batch_tokens),
          {std::max(data.train.longest(), data.eval.longest()),
           divide_up(std::ssize(data.train.tokens), data.train.size()), steps.most_tokens()}};
}

}  // namespace

Batches::Batches(const World& world, const Config& config, ModelFiles& files, int vocabulary) : world_(world) {
  note_progress("waiting for the data");
  if (world.is_root()) {
    dataset_ = load_dataset(config, files, vocabulary);
    course_ = plan_course(dataset_, steps_.emplace(dataset_.train, config.train), config.train);
    log("{}\nSteps: {}, of up to {} tokens", dataset_.summary(), course_.steps, course_.workload.step_tokens);
  }
  world.broadcast(course_);
}

Examples Batches::for_step(int64_t step) { return shared(steps_ ? steps_->batch(step) : Examples{}); }

Examples Batches::for_evaluation(int64_t index) const {
  const auto start_of = [&](int64_t batch) { return dataset_.eval.size() * batch / course_.eval_batches; };
  std::vector<int64_t> chosen(start_of(index + 1) - start_of(index));
  std::iota(chosen.begin(), chosen.end(), start_of(index));
  return shared(dataset_.eval.select(chosen));
}

Examples Batches::shared(Examples batch) const {
  note_progress("waiting for the next batch");
  world_.broadcast(batch.tokens);
  world_.broadcast(batch.labels);
  world_.broadcast(batch.ends);
  world_.broadcast(batch.ids);
  return batch;
}

}  // namespace pptrain
