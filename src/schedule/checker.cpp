#include <algorithm>
#include <optional>
#include <set>

#include "pptrain/base/error.hpp"
#include "pptrain/schedule/sweep_schedule.hpp"
#include "walk.hpp"

namespace pptrain {
namespace {

using Kind = Action::Kind;

/// The action of the same range that must have run before.
std::optional<Kind> prerequisite(const Action& action, int last_range) {
  switch (action.kind) {
    case Kind::receive_input:
      return std::nullopt;
    case Kind::forward:
      return action.range == 0 ? std::nullopt : std::optional(Kind::receive_input);
    case Kind::send_output:
      return Kind::forward;
    case Kind::receive_gradient:
      return Kind::send_output;
    case Kind::backward:
      return action.range == last_range ? Kind::forward : Kind::receive_gradient;
    default:
      return Kind::backward;
  }
}

void check_order(const ActionList& list, int last_range, std::set<Action>& done) {
  for (const Action& action : list) {
    const auto needed = prerequisite(action, last_range);
    expect(!needed || done.contains({*needed, action.micro_batch, action.range}), "every action to follow its input");
    expect(done.insert(action).second, "no action to run twice");
  }
}

/// `done` holds the actions that ran before, and gets these.
void check_lists(const Schedule& schedule, int last_range, std::set<Action>& done) {
  for (const ActionList& list : schedule) check_order(list, last_range, done);
  expect(walk(schedule, [](const Action&) {}), "a schedule without deadlock");
}

}  // namespace

void check_schedule(const Schedule& schedule) {
  int last_range = 0;
  for (const ActionList& list : schedule) {
    for (const Action& action : list) last_range = std::max(last_range, action.range);
  }
  std::set<Action> done;
  check_lists(schedule, last_range, done);
}

void SweepChecker::check(const Schedule& part) {
  stages_ = static_cast<int>(part.size());
  check_lists(part, stages_ - 1, done_);
}

void SweepChecker::check_finished(const SweepSchedule::Step& step) {
  for (int micro_batch = step.first; micro_batch < step.first + step.count; ++micro_batch) {
    for (int stage = 0; stage < stages_; ++stage)
      expect(done_.contains({Kind::backward, micro_batch, stage}), "a step's passes to end before its update");
  }
  std::erase_if(done_, [&](const Action& action) { return action.micro_batch < step.end; });
}

}  // namespace pptrain
