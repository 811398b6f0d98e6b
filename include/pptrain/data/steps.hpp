#pragma once

#include "pptrain/base/random.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/data/examples.hpp"

namespace pptrain {

inline constexpr int64_t largest_automatic_step = 131072;

std::vector<int64_t> shuffled_order(int64_t count, RandomKey key);

/// The examples from `begin` to before `end`, and how often an epoch goes through them.
struct WeightedRange {
  int64_t begin = 0;
  int64_t end = 0;
  double weight = 1;
};

int64_t mean_epoch_tokens(const ExampleSource& examples, const std::vector<WeightedRange>& sets);
int64_t automatic_tokens_per_step(int64_t epoch_tokens);
/// What "auto" meant in the first versions, whose runs keep it.
int64_t first_tokens_per_step(int64_t epoch_tokens);

/// Which examples each step trains on. It follows from the job alone. An epoch's last step may be short.
class StepPlan {
 public:
  /// `examples` must outlive it. Without `sets`, an epoch takes each example once.
  StepPlan(const ExampleSource& examples, const TrainSettings& settings, std::vector<WeightedRange> sets = {});

  int64_t steps() const { return steps_; }
  /// 0 if the settings give the steps.
  double epochs() const { return epochs_; }
  int64_t epoch_examples() const { return std::ssize(current_.order); }
  /// No step has more.
  int64_t most_tokens() const;
  /// `step` counts from 1, and must not fall from one call to the next.
  Examples batch(int64_t step);

 private:
  struct Epoch {
    int64_t index = 0;
    int64_t steps_before = 0;
    std::vector<int64_t> order;
    std::vector<int64_t> step_ends;  ///< places in `order`
  };
  std::vector<int64_t> members_of(int64_t epoch) const;
  Epoch plan_epoch(int64_t index, int64_t steps_before) const;

  const ExampleSource& examples_;
  TrainSettings settings_;
  std::vector<WeightedRange> sets_;
  int64_t tokens_per_step_;
  int64_t steps_ = 0;
  Epoch current_;
  double epochs_ = 0;
};

}  // namespace pptrain
