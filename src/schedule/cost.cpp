#include <algorithm>

#include "walk.hpp"

namespace pptrain {
namespace {

/// When each of a range's buffers was last used.
struct RingTimes {
  explicit RingTimes(const RingSizes& sizes)
      : inputs(sizes.inputs), outputs(sizes.outputs), gradients(sizes.gradients) {}

  std::vector<double> inputs;
  std::vector<double> outputs;
  std::vector<double> gradients;
};

/// Starts when all resources are free, and holds them for `seconds`.
void occupy(std::initializer_list<double*> resources, double seconds) {
  double start = 0;
  for (const double* free_at : resources) start = std::max(start, *free_at);
  for (double* free_at : resources) *free_at = start + seconds;
}

}  // namespace

double seconds_of(const Schedule& schedule, std::span<const RangeCost> ranges, double transfer_seconds) {
  const auto stages = static_cast<int>(schedule.size());
  const auto count = static_cast<int>(ranges.size());
  std::vector<double> devices(stages);
  std::vector<double> links(stages);
  std::vector<RingTimes> rings;
  rings.reserve(count);
  for (int range = 0; range < count; ++range) rings.emplace_back(RingSizes(stages, range, count));

  walk(schedule, [&](const Action& action) {
    const auto in = [&](std::vector<double>& ring) { return &ring[action.micro_batch % ring.size()]; };
    const auto buffer_of = [&](const Action& end) {
      RingTimes& own = rings[end.range];
      if (end.kind == Action::Kind::receive_input) return in(own.inputs);
      return in(end.kind == Action::Kind::send_output ? own.outputs : own.gradients);
    };
    RingTimes& own = rings[action.range];
    if (action.is_transfer()) {
      const Action other = action.counterpart();
      occupy({&links[action.range % stages], &links[other.range % stages], buffer_of(action), buffer_of(other)},
             transfer_seconds);
    } else if (action.kind == Action::Kind::forward) {
      occupy({&devices[action.range % stages], in(own.inputs), in(own.outputs)}, ranges[action.range].forward);
    } else {
      occupy({&devices[action.range % stages], in(own.inputs), in(own.gradients)}, ranges[action.range].backward);
    }
  });
  return std::ranges::max(devices);
}

}  // namespace pptrain
