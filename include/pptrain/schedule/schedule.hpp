#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace pptrain {

struct Action {
  enum class Kind : uint8_t { receive_input, forward, send_output, receive_gradient, backward, send_gradient };

  Kind kind;
  int micro_batch;
  int range;  ///< an index into Layout::ranges; transfers go to its neighbours

  auto operator<=>(const Action&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 misreads it
  bool is_transfer() const { return kind != Kind::forward && kind != Kind::backward; }
  /// The other end of a transfer.
  Action counterpart() const;
  /// "forward 3", with micro-batches counted from 1
  std::string label() const;
};

using ActionList = std::vector<Action>;
/// A list for each stage.
using Schedule = std::vector<ActionList>;

/// With several chunks it is interleaved: range r then runs on stage r % stages.
Schedule one_forward_one_backward(int stages, int micro_batches, int chunks = 1);
Schedule forward_only(int stages, int micro_batches, int chunks = 1);

/// How many buffers a range has. Micro-batches take them in turn, and a transfer uses a spare one while passes use
/// the others.
struct RingSizes {
  RingSizes(int stages, int range, int ranges);

  int slots;  ///< the most micro-batches between their forward and backward passes
  int inputs;
  int outputs;
  int gradients;
};

/// Throws unless every action has its input and all lists end, even if each transfer blocks both of its ends.
void check_schedule(const Schedule& schedule);

struct RangeCost {
  double forward = 0;
  double backward = 0;
};
/// The time until all stages have ended. A stage's transfers run one at a time, concurrently with its passes, and a
/// transfer and a pass wait for each other only if they use the same buffer.
double seconds_of(const Schedule& schedule, std::span<const RangeCost> ranges, double transfer_seconds);

}  // namespace pptrain
