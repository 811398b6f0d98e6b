#include "pptrain/schedule/schedule.hpp"

#include <fmt/format.h>

#include <array>

namespace pptrain {
namespace {

using Kind = Action::Kind;

/// Stage s runs micro-batch i forward at tick s + 2i, and backward at tick 2 * stages - 1 - s + 2i. Each message then
/// arrives just before it is used, so two buffers a link are enough. All stages list their transfers in one global
/// order, which is why none can wait in a circle. Activations go first: a stage can take them in while it still runs
/// backward.
Schedule by_ticks(int stages, int micro_batches, bool with_backward) {
  Schedule schedule(stages);
  const auto add = [&](Kind kind, int stage, int ticks_since_first) {
    const int micro_batch = ticks_since_first / 2;
    if (ticks_since_first < 0 || ticks_since_first % 2 != 0 || micro_batch >= micro_batches) return;
    const Action action{kind, micro_batch, stage};
    schedule[stage].push_back(action);
    if (action.is_transfer()) schedule[action.counterpart().range].push_back(action.counterpart());
  };
  for (int tick = 0; tick < 2 * (micro_batches + stages); ++tick) {
    const auto backward_ticks = [&](int stage) { return with_backward ? tick - (2 * stages - 1 - stage) : -1; };
    for (int stage = 0; stage < stages; ++stage) {
      add(Kind::forward, stage, tick - stage);
      add(Kind::backward, stage, backward_ticks(stage));
    }
    for (int stage = 0; stage + 1 < stages; ++stage) add(Kind::send_output, stage, tick - stage);
    for (int stage = 1; stage < stages; ++stage) add(Kind::send_gradient, stage, backward_ticks(stage));
  }
  return schedule;
}

}  // namespace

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

Schedule one_forward_one_backward(int stages, int micro_batches) { return by_ticks(stages, micro_batches, true); }
Schedule forward_only(int stages, int micro_batches) { return by_ticks(stages, micro_batches, false); }
int in_flight(int stages, int range) { return stages - range; }

}  // namespace pptrain
