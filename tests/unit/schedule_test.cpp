#include "pptrain/schedule/schedule.hpp"

#include "support.hpp"

using namespace pptrain;
using Kind = Action::Kind;

namespace {

/// The most micro-batches that lie between an action of one kind and that of the other.
int most_held(const ActionList& list, Kind takes, Kind frees) {
  int held = 0;
  int most = 0;
  for (const Action& action : list) {
    held += static_cast<int>(action.kind == takes) - static_cast<int>(action.kind == frees);
    most = std::max(most, held);
  }
  return most;
}

}  // namespace

TEST_CASE("every schedule ends, runs each pass once, and stays within a stage's buffers") {
  for (int stages = 1; stages <= 9; ++stages) {
    for (int micro_batches = 0; micro_batches <= 20; ++micro_batches) {
      const Schedule schedule = one_forward_one_backward(stages, micro_batches);
      CHECK_NOTHROW(check_schedule(schedule));
      CHECK_NOTHROW(check_schedule(forward_only(stages, micro_batches)));
      for (int stage = 0; stage < stages; ++stage) {
        const ActionList& list = schedule[stage];
        CHECK(std::ranges::count(list, Kind::backward, &Action::kind) == micro_batches);
        CHECK(most_held(list, Kind::forward, Kind::backward) == std::min(micro_batches, in_flight(stages, stage)));
        CHECK(most_held(list, Kind::receive_input, Kind::backward) <= in_flight(stages, stage));
        CHECK(most_held(list, Kind::receive_gradient, Kind::backward) <= 1);
      }
    }
  }
}

TEST_CASE("the checker finds two ranks that both send first") {
  Schedule schedule = one_forward_one_backward(2, 3);
  ActionList& last = schedule[1];
  const auto send = std::ranges::find(last, Action{Kind::send_gradient, 0, 1});
  REQUIRE((send - 1)->kind == Kind::receive_input);
  std::iter_swap(send, send - 1);
  CHECK_THROWS_WITH(check_schedule(schedule), doctest::Contains("deadlock"));
}

TEST_CASE("the checker finds a pass that runs before its input") {
  Schedule schedule = one_forward_one_backward(2, 1);
  std::swap(schedule[1][0], schedule[1][1]);
  CHECK_THROWS_WITH(check_schedule(schedule), doctest::Contains("follow its input"));
}
