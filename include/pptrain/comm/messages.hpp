#pragma once

#include <optional>

#include "pptrain/comm/world.hpp"

namespace pptrain {

/// Lists of integers from one rank to another, which arrive in the order that they were sent. All ranks build it
/// together.
class Messages {
 public:
  using Message = std::vector<int32_t>;

  explicit Messages(const World& world);
  ~Messages();

  /// It does not wait for the receiver.
  void send(Message message, int to_rank);
  std::optional<Message> try_receive(int from_rank);
  Message receive(int from_rank);
  /// Waits until all that was sent has left.
  void flush();

 private:
  struct Links;
  std::unique_ptr<Links> links_;
};

}  // namespace pptrain
