#include "pptrain/comm/messages.hpp"

#include <list>

#include "communicator.hpp"

namespace pptrain {

struct Messages::Links {
  struct Outgoing {
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  Communicator communicator;
  std::list<Outgoing> outgoing;
};

Messages::Messages(const World& world) : links_(world.size() > 1 ? std::make_unique<Links>() : nullptr) {}

Messages::~Messages() = default;

void Messages::send(Message message, int to_rank) {
  auto& outgoing = links_->outgoing;
  while (!outgoing.empty() && is_complete(outgoing.front().request)) outgoing.pop_front();
  Links::Outgoing& own = outgoing.emplace_back(Links::Outgoing{std::move(message)});
  check_mpi(MPI_Isend(own.message.data(), static_cast<int>(own.message.size()), MPI_INT32_T, to_rank, 0,
                      links_->communicator.get(), &own.request));
}

std::optional<Messages::Message> Messages::try_receive(int from_rank) {
  int has_arrived = 0;
  MPI_Status status{};
  check_mpi(MPI_Iprobe(from_rank, 0, links_->communicator.get(), &has_arrived, &status));
  if (has_arrived == 0) return std::nullopt;
  int count = 0;
  check_mpi(MPI_Get_count(&status, MPI_INT32_T, &count));
  Message message(count);
  run_mpi(MPI_Irecv, message.data(), count, MPI_INT32_T, from_rank, 0, links_->communicator.get());
  return message;
}

Messages::Message Messages::receive(int from_rank) {
  std::optional<Message> message;
  wait_until([&] { return (message = try_receive(from_rank)).has_value(); });
  return std::move(*message);
}

void Messages::flush() {
  for (; links_ && !links_->outgoing.empty(); links_->outgoing.pop_front()) complete(links_->outgoing.front().request);
}

}  // namespace pptrain
