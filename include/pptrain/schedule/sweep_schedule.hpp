#pragma once

#include <deque>
#include <set>

#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// Plain 1F1B over the steps of several adapters, which follow each other into a pipeline that need not drain. It comes
/// in parts. Between two parts the ranks meet, and update the adapters whose steps have left.
class SweepSchedule {
 public:
  struct Step {
    size_t adapter;
    int first;  ///< the number of its first micro-batch
    int count;
    int end;  ///< where the next step begins
  };

  /// `stagger` is from stagger_for.
  SweepSchedule(int stages, double stagger) : stages_(stages), stagger_(stagger) {}

  bool is_empty() const { return steps_.empty(); }
  bool is_under_way(size_t adapter) const;
  /// `places` is the count of the replica that has most, so that all replicas' steps leave together.
  void add_step(size_t adapter, int micro_batches, int places);
  /// Lets all steps enter, and goes on until at least one has left or, with `drain`, all.
  Schedule next_part(bool drain);
  /// The step that a micro-batch of the last part belongs to.
  const Step& step_of(int micro_batch) const;
  /// Those that have left the pipeline since the last call.
  std::vector<Step> take_finished();

 private:
  /// A step has left once so many places have entered.
  int leaves_at(const Step& step) const { return step.end - 1 + stages_; }
  bool holds(int micro_batch) const;

  int stages_;
  double stagger_;
  std::deque<Step> steps_;
  int entered_ = 0;  ///< micro-batches, and gaps between them
};

/// check_schedule, for the parts of a SweepSchedule.
class SweepChecker {
 public:
  void check(const Schedule& part);
  /// Throws unless every stage has run all of the step's backward passes.
  void check_finished(const SweepSchedule::Step& step);

 private:
  int stages_ = 0;
  std::set<Action> done_;
};

/// How many ticks of 1F1B each stage runs ahead of the one before it. A part ends at that slant, so that the stages
/// reach their meeting together.
double stagger_for(std::span<const RangeCost> ranges);
/// The mean time of one adapter's step, while all of them have steps left.
double sweep_step_seconds(int adapters, int micro_batches, std::span<const RangeCost> ranges, double transfer_seconds);

}  // namespace pptrain
