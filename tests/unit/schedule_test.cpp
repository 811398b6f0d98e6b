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

ActionList of_range(const Schedule& schedule, int range) {
  ActionList list = schedule[range % schedule.size()];
  std::erase_if(list, [&](const Action& action) { return action.range != range; });
  return list;
}

void check_ends_within_buffers(int stages, int micro_batches, int chunks) {
  const Schedule training = one_forward_one_backward(stages, micro_batches, chunks);
  const Schedule evaluation = forward_only(stages, micro_batches, chunks);
  REQUIRE_NOTHROW(check_schedule(training));
  REQUIRE_NOTHROW(check_schedule(evaluation));
  for (int range = 0; range < stages * chunks; ++range) {
    const ActionList list = of_range(training, range);
    const RingSizes rings(stages, range, stages * chunks);
    REQUIRE(std::ranges::count(list, Kind::backward, &Action::kind) == micro_batches);
    REQUIRE(most_held(list, Kind::forward, Kind::backward) == std::min(micro_batches, rings.slots));
    REQUIRE(most_held(list, Kind::receive_input, Kind::backward) <= rings.inputs);
    REQUIRE(most_held(of_range(evaluation, range), Kind::receive_input, Kind::forward) <= rings.inputs);
    if (range > 0) REQUIRE(most_held(list, Kind::receive_gradient, Kind::send_gradient) <= rings.gradients);
    if (chunks > 1) continue;
    // Without interleaving, nothing is received ahead.
    REQUIRE(most_held(list, Kind::receive_input, Kind::backward) <= rings.slots);
    REQUIRE(most_held(list, Kind::receive_gradient, Kind::backward) <= 1);
  }
}

}  // namespace

TEST_CASE("every schedule ends, runs each pass once, and stays within a stage's buffers") {
  for (int stages = 1; stages <= 9; ++stages) {
    for (int chunks = 1; chunks <= (stages == 1 ? 1 : 5); ++chunks) {
      for (int micro_batches = 0; micro_batches <= std::max(20, 3 * stages + 1); ++micro_batches) {
        INFO(stages, " stages, ", chunks, " chunks, ", micro_batches, " micro-batches");
        check_ends_within_buffers(stages, micro_batches, chunks);
      }
    }
  }
}

TEST_CASE("with even ranges and free transfers, a step takes as long as the textbook says") {
  for (const int chunks : {1, 2, 4}) {
    const std::vector<RangeCost> ranges(size_t{8} * chunks, {1.0 / chunks, 2.0 / chunks});
    const Schedule schedule = one_forward_one_backward(8, 32, chunks);
    CHECK(seconds_of(schedule, ranges, 0) == 3 * (32 + 7.0 / chunks));
    CHECK(seconds_of(schedule, ranges, 0.01) > 3 * (32 + 7.0 / chunks));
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
