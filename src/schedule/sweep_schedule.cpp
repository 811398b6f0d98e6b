#include "pptrain/schedule/sweep_schedule.hpp"

#include <algorithm>
#include <cmath>

#include "pptrain/base/expect.hpp"
#include "ticks.hpp"

namespace pptrain {
namespace {

double sweep_seconds(int adapters, int steps, int micro_batches, std::span<const RangeCost> ranges,
                     double transfer_seconds) {
  SweepSchedule schedule(static_cast<int>(ranges.size()), stagger_for(ranges));
  std::vector<int> begun(adapters);
  for (double seconds = 0;; schedule.take_finished()) {
    for (size_t adapter = 0; adapter < begun.size(); ++adapter) {
      if (begun[adapter] == steps || schedule.is_under_way(adapter)) continue;
      schedule.add_step(adapter, micro_batches, micro_batches);
      ++begun[adapter];
    }
    if (schedule.is_empty()) return seconds;
    // The meeting also waits for the last transfers.
    seconds +=
        seconds_of(schedule.next_part(false), ranges, transfer_seconds) + (ranges.size() > 1 ? transfer_seconds : 0);
  }
}

}  // namespace

bool SweepSchedule::is_under_way(size_t adapter) const {
  return std::ranges::count(steps_, adapter, &Step::adapter) > 0;
}

void SweepSchedule::add_step(size_t adapter, int micro_batches, int places) {
  expect(!is_under_way(adapter), "an adapter's step to wait for its last one");
  const int first = std::max(entered_, steps_.empty() ? 0 : steps_.back().end);
  steps_.push_back({adapter, first, micro_batches, first + places});
}

const SweepSchedule::Step& SweepSchedule::step_of(int micro_batch) const {
  return *std::ranges::upper_bound(steps_, micro_batch, {}, &Step::end);
}

bool SweepSchedule::holds(int micro_batch) const {
  if (micro_batch >= steps_.back().end) return false;
  const Step& step = step_of(micro_batch);
  return micro_batch >= step.first && micro_batch < step.first + step.count;
}

Schedule SweepSchedule::next_part(bool drain) {
  Schedule part(stages_);
  if (steps_.empty()) return part;
  const int before = entered_;
  entered_ = std::max({entered_, steps_.back().end, leaves_at(drain ? steps_.back() : steps_.front())});
  for (int tick = 2 * before; tick < 2 * entered_ + stages_; ++tick) {
    for (const Action& action : actions_in_tick(stages_, tick, true)) {
      // A transfer belongs to the part that has its tick at both ends.
      const int stage = action.kind == Action::Kind::send_gradient ? action.range - 1 : action.range;
      const int at_first_stage = tick - static_cast<int>(std::lround(stagger_ * stage));
      if (at_first_stage >= 2 * before && at_first_stage < 2 * entered_ && holds(action.micro_batch))
        append_action(action, part);
    }
  }
  return part;
}

std::vector<SweepSchedule::Step> SweepSchedule::take_finished() {
  std::vector<Step> finished;
  for (; !steps_.empty() && leaves_at(steps_.front()) <= entered_; steps_.pop_front())
    finished.push_back(steps_.front());
  return finished;
}

double stagger_for(std::span<const RangeCost> ranges) {
  RangeCost sum;
  for (const RangeCost& range : ranges) sum = {sum.forward + range.forward, sum.backward + range.backward};
  return std::max(0.0, (sum.backward - sum.forward) / (sum.backward + sum.forward));
}

double sweep_step_seconds(int adapters, int micro_batches, std::span<const RangeCost> ranges, double transfer_seconds) {
  constexpr int to_settle = 2;
  constexpr int timed = 6;
  return (sweep_seconds(adapters, to_settle + timed, micro_batches, ranges, transfer_seconds) -
          sweep_seconds(adapters, to_settle, micro_batches, ranges, transfer_seconds)) /
         (timed * adapters);
}

}  // namespace pptrain
