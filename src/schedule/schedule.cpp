#include "pptrain/schedule/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ticks.hpp"

namespace pptrain {
namespace {

using Kind = Action::Kind;

/// The passes of one direction in one round. Micro-batches go in groups of `stages`, so that a group's first one
/// reaches the next chunk just after its last one has entered this chunk.
std::vector<Action> passes_in_round(Kind pass, int round, int stages, int micro_batches, int chunks) {
  const bool forward = pass == Kind::forward;
  const int ranges = stages * chunks;
  std::vector<Action> passes;
  // Every other stage first, so that the transfers do not wait for each other in a chain.
  for (const int parity : {0, 1}) {
    for (int stage = parity; stage < stages; stage += 2) {
      const int turn = round - (forward ? stage : ranges - 1 + stages - 1 - stage);
      const int micro_batch = turn / ranges * stages + turn % stages;
      const int chunk = forward ? turn % ranges / stages : chunks - 1 - turn % ranges / stages;
      if (turn >= 0 && micro_batch < micro_batches) passes.push_back({pass, micro_batch, chunk * stages + stage});
    }
  }
  return passes;
}

/// In each round a stage runs one pass forward and then one backward, and sends each result at once. Unlike in plain
/// 1F1B, a transfer overlaps with the pass in the other direction.
Schedule interleaved_schedule(int stages, int micro_batches, int chunks, bool with_backward) {
  Schedule schedule(stages);
  const int ranges = stages * chunks;
  const auto add_all = [&](Kind pass, Kind send, int last_range, int round) {
    const std::vector<Action> passes = passes_in_round(pass, round, stages, micro_batches, chunks);
    for (const Action& action : passes) append_action(action, schedule);
    for (const Action& done : passes) {
      if (done.range != last_range) append_action({send, done.micro_batch, done.range}, schedule);
    }
  };
  for (int round = 0; round < (micro_batches / stages + 3) * ranges; ++round) {
    add_all(Kind::forward, Kind::send_output, ranges - 1, round);
    if (with_backward) add_all(Kind::backward, Kind::send_gradient, 0, round);
  }
  return schedule;
}

int in_flight(int stages, int range, int ranges) {
  if (ranges == stages) return stages - range;
  // A micro-batch stays for this many rounds, and a group of them arrives in every `ranges` rounds.
  const int rounds = 2 * (ranges - 1 - range) + 1;
  return rounds / ranges * stages + std::min(rounds % ranges, stages);
}

Schedule plain_schedule(int stages, int micro_batches, bool with_backward) {
  Schedule schedule(stages);
  for (int tick = 0; tick < 2 * (micro_batches + stages); ++tick) {
    for (const Action& action : actions_in_tick(stages, tick, with_backward)) {
      if (action.micro_batch < micro_batches) append_action(action, schedule);
    }
  }
  return schedule;
}

}  // namespace

void append_action(const Action& action, Schedule& schedule) {
  schedule[action.range % schedule.size()].push_back(action);
  if (action.is_transfer()) schedule[action.counterpart().range % schedule.size()].push_back(action.counterpart());
}

/// Stage s runs micro-batch i forward at tick s + 2i, and backward at tick 2 * stages - 1 - s + 2i. Each message then
/// arrives just before it is used, so two buffers a link are enough. All stages list their transfers in one global
/// order, which is why they cannot deadlock. Activations go first: a stage can take them in while it still runs
/// backward.
std::vector<Action> actions_in_tick(int stages, int tick, bool with_backward) {
  std::vector<Action> actions;
  const auto add = [&](Kind kind, int stage, int ticks_since_first) {
    if (ticks_since_first >= 0 && ticks_since_first % 2 == 0) actions.push_back({kind, ticks_since_first / 2, stage});
  };
  const auto backward_ticks = [&](int stage) { return with_backward ? tick - (2 * stages - 1 - stage) : -1; };
  for (int stage = 0; stage < stages; ++stage) {
    add(Kind::forward, stage, tick - stage);
    add(Kind::backward, stage, backward_ticks(stage));
  }
  for (int stage = 0; stage + 1 < stages; ++stage) add(Kind::send_output, stage, tick - stage);
  for (int stage = 1; stage < stages; ++stage) add(Kind::send_gradient, stage, backward_ticks(stage));
  return actions;
}

Action Action::counterpart() const {
  if (kind == Kind::send_output) return {Kind::receive_input, micro_batch, range + 1};
  if (kind == Kind::receive_input) return {Kind::send_output, micro_batch, range - 1};
  if (kind == Kind::send_gradient) return {Kind::receive_gradient, micro_batch, range - 1};
  return {Kind::send_gradient, micro_batch, range + 1};
}

std::string Action::label() const {
  constexpr std::array verbs{"receive input",    "forward",  "send output",
                             "receive gradient", "backward", "send gradient"};
  return fmt::format("{} {}", verbs.at(static_cast<size_t>(kind)), micro_batch + 1);
}

Schedule one_forward_one_backward(int stages, int micro_batches, int chunks) {
  return chunks == 1 ? plain_schedule(stages, micro_batches, true)
                     : interleaved_schedule(stages, micro_batches, chunks, true);
}

Schedule forward_only(int stages, int micro_batches, int chunks) {
  return chunks == 1 ? plain_schedule(stages, micro_batches, false)
                     : interleaved_schedule(stages, micro_batches, chunks, false);
}

RingSizes::RingSizes(int stages, int range, int ranges)
    : slots(in_flight(stages, range, ranges)),
      inputs(range == 0 ? slots : slots + 1),
      outputs(range + 1 == ranges ? 1 : 2),
      gradients(ranges == 1 ? 1 : 2) {}

}  // namespace pptrain
