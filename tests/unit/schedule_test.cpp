#include "pptrain/schedule/schedule.hpp"

#include "pptrain/schedule/sweep_schedule.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;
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

/// Fails if a micro-batch takes a buffer of a ring that another one still holds.
void check_ring(const ActionList& list, int size, Kind takes, Kind frees) {
  std::set<int> held;
  for (const Action& action : list) {
    if (action.kind == takes) REQUIRE(held.insert(action.micro_batch % size).second);
    if (action.kind == frees) held.erase(action.micro_batch % size);
  }
}

/// Steps of random sizes, with gaps as a replica has them, and with drains as for an evaluation.
Schedule random_sweep(std::mt19937& chance, int stages, int& micro_batches) {
  SweepSchedule schedule(stages, between(chance, 0, 9) / 10.0);
  SweepChecker checker;
  Schedule whole(stages);
  std::vector<int> steps_left(between(chance, 1, 5));
  for (int& steps : steps_left) steps = between(chance, 1, 5);
  do {
    for (size_t adapter = 0; adapter < steps_left.size(); ++adapter) {
      if (schedule.is_under_way(adapter) || steps_left[adapter]-- <= 0) continue;
      const int count = between(chance, 0, 6);
      schedule.add_step(adapter, count, std::max(1, count + between(chance, 0, 1)));
      micro_batches += count;
    }
    const Schedule part = schedule.next_part(chance() % 5 == 0);
    checker.check(part);
    for (const SweepSchedule::Step& step : schedule.take_finished()) checker.check_finished(step);
    for (int stage = 0; stage < stages; ++stage) std::ranges::copy(part[stage], std::back_inserter(whole[stage]));
  } while (!schedule.is_empty() || std::ranges::max(steps_left) > 0);
  return whole;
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

TEST_CASE("the parts of a sweep's schedule each end, run each pass once, and stay within a stage's buffers") {
  std::mt19937 chance(1);
  for (int trial = 0; trial < 300; ++trial) {
    const int stages = between(chance, 1, 9);
    int micro_batches = 0;
    const Schedule whole = random_sweep(chance, stages, micro_batches);
    for (int stage = 0; stage < stages; ++stage) {
      const RingSizes rings(stages, stage, stages);
      REQUIRE(std::ranges::count(whole[stage], Kind::backward, &Action::kind) == micro_batches);
      check_ring(whole[stage], rings.slots, Kind::forward, Kind::backward);
      check_ring(whole[stage], rings.inputs, Kind::receive_input, Kind::backward);
      if (stage + 1 < stages) check_ring(whole[stage], rings.outputs, Kind::forward, Kind::send_output);
      if (stage > 0) check_ring(whole[stage], rings.gradients, Kind::receive_gradient, Kind::send_gradient);
    }
  }
}

TEST_CASE("the checker finds an update in a sweep that comes before its step's last pass") {
  SweepSchedule schedule(4, 0);
  schedule.add_step(0, 3, 3);
  schedule.add_step(1, 3, 3);
  SweepChecker checker;
  checker.check(schedule.next_part(false));
  CHECK_NOTHROW(checker.check_finished(schedule.step_of(0)));
  CHECK_THROWS_WITH(checker.check_finished(schedule.step_of(3)), doctest::Contains("before its update"));
}

TEST_CASE("with 8 stages and 4 micro-batches a step, a sweep of four is at least twice as fast as four runs") {
  for (const double backward : {1.0, 1.5, 2.0}) {
    const double in_sweep = sweep_step_seconds(4, 4, std::vector<RangeCost>(8, {1, backward}), 0.01);
    for (const int chunks : {1, 5}) {
      const std::vector<RangeCost> ranges(size_t{8} * chunks, {1.0 / chunks, backward / chunks});
      const double gain = seconds_of(one_forward_one_backward(8, 4, chunks), ranges, 0.01) / in_sweep;
      INFO("backward ", backward, ", chunks ", chunks);
      CHECK(gain >= 2);
    }
  }
}
