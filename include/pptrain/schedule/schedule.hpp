#pragma once

#include <cstdint>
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

/// 1F1B with one range a stage.
Schedule one_forward_one_backward(int stages, int micro_batches);
Schedule forward_only(int stages, int micro_batches);
/// How many micro-batches a range holds between their forward and backward passes, at most.
int in_flight(int stages, int range);

/// Throws unless every action has its input and all lists end, even if each transfer blocks both of its ends.
void check_schedule(const Schedule& schedule);

}  // namespace pptrain
