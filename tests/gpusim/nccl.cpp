// NCCL over MPI. A send blocks its stream until it is received, and a call reaches its stream only when the
// communicator's state is next asked for: both are the least that NCCL promises.

#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <set>

#include "counters.hpp"
#include "fault.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "streams.hpp"

using namespace gpusim;

namespace {

/// The content of an ncclUniqueId.
struct Meeting {
  int leader;  ///< in MPI_COMM_WORLD
  int tag;
};

struct Member {
  int rank;
  int process;  ///< in MPI_COMM_WORLD
  uint64_t card;
};

int own_process() {
  int process = 0;
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) MPI_Comm_rank(MPI_COMM_WORLD, &process);
  return process;
}

/// GPUSIM_LINK is "FAULT" for all ranks, or "FAULT:RANK".
bool link_fault(const std::string& kind) {
  const std::string chosen = setting("GPUSIM_LINK");
  return chosen == kind || chosen == fmt::format("{}:{}", kind, own_process());
}

int library_version() { return std::stoi(setting("GPUSIM_NCCL_VERSION", "22803")); }

int64_t connection_bytes() { return std::stoll(setting("GPUSIM_NCCL_MIB", "1")) << 20U; }

struct Message {
  int process;
  int tag;
  bool outgoing;
  std::vector<std::byte> bytes;
  MPI_Request request = MPI_REQUEST_NULL;
  bool started = false;

  bool advance() {
    if (!std::exchange(started, true)) {
      const int count = static_cast<int>(bytes.size());
      if (outgoing) MPI_Issend(bytes.data(), count, MPI_BYTE, process, tag, MPI_COMM_WORLD, &request);
      if (!outgoing) MPI_Irecv(bytes.data(), count, MPI_BYTE, process, tag, MPI_COMM_WORLD, &request);
    }
    if (request == MPI_REQUEST_NULL) return true;
    int done = 0;
    MPI_Status status;
    MPI_Test(&request, &done, &status);
    if (done == 0 || outgoing) return done != 0;
    int count = 0;
    MPI_Get_count(&status, MPI_BYTE, &count);
    if (count != std::ssize(bytes)) fault("a receive of {} bytes met a send of {}", bytes.size(), count);
    return true;
  }
};

/// Messages that one call sends and receives. They are made when its stream reaches it.
struct Exchange {
  std::function<std::vector<Message>()> begin;
  std::function<void(const std::vector<Message>&)> end;
  std::vector<Message> messages;
};

std::vector<std::byte> read_device(const void* start, size_t bytes) {
  if (dry()) return {};
  open_device_memory();
  return {static_cast<const std::byte*>(start), static_cast<const std::byte*>(start) + bytes};
}

std::vector<std::byte> room_for(size_t bytes) { return std::vector<std::byte>(dry() ? 0 : bytes); }

void write_device(void* start, const std::vector<std::byte>& bytes) {
  open_device_memory();
  std::ranges::copy(bytes, static_cast<std::byte*>(start));
}

}  // namespace

struct ncclComm {
  int rank;
  int tag;
  std::vector<Member> members;
  bool aborted = false;
  bool initializing = true;
  std::function<void()> not_yet_enqueued{};
  std::set<std::string> connections{};
};

namespace {

// Kept to the end, because MPI may still refer to the messages of an aborted call.
std::vector<std::unique_ptr<ncclComm>> communicators;
std::vector<std::shared_ptr<Exchange>> abandoned;

bool any_call_made = false;

/// Each direction to a peer, and each algorithm of the sum, takes memory at its first use.
bool connect(ncclComm_t communicator, const std::string& connection) {
  if (communicator->connections.contains(connection)) return true;
  return take_library_memory(connection_bytes()) && communicator->connections.insert(connection).second;
}

ncclResult_t submit(ncclComm_t communicator, cudaStream_t stream, const char* name, const std::string& connection,
                    Exchange described) {
  if (library_version() < NCCL_VERSION(2, 24, 0) && current_card_index() != 0)
    fault("this version of NCCL opens a context on GPU 0");
  if (!connect(communicator, connection)) return ncclUnhandledCudaError;
  any_call_made = true;
  if (communicator->initializing || communicator->not_yet_enqueued)
    fault("{} on a communicator that is in progress", name);
  ++counters().transfers;
  ++transfers_in_flight();
  const auto task = [communicator, exchange = std::make_shared<Exchange>(std::move(described))] {
    if (communicator->aborted) {
      abandoned.push_back(exchange);
    } else {
      if (link_fault("hang")) return false;
      if (exchange->begin) exchange->messages = std::exchange(exchange->begin, nullptr)();
      bool all_done = true;
      for (Message& message : exchange->messages) all_done = message.advance() && all_done;
      if (!all_done) return false;
      exchange->end(exchange->messages);
    }
    --transfers_in_flight();
    return true;
  };
  communicator->not_yet_enqueued = [=] { enqueue(stream, name, task); };
  return ncclInProgress;
}

std::vector<Member> meet(const Meeting& meeting, const Member& own, int size) {
  std::vector<Member> members(size, own);
  const int table_bytes = size * static_cast<int>(sizeof own);
  if (own.process != meeting.leader) {
    MPI_Sendrecv(&own, sizeof own, MPI_BYTE, meeting.leader, meeting.tag, members.data(), table_bytes, MPI_BYTE,
                 meeting.leader, meeting.tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return members;
  }
  for (int i = 1; i < size; ++i) {
    MPI_Recv(&members[i], sizeof own, MPI_BYTE, MPI_ANY_SOURCE, meeting.tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  std::ranges::sort(members, {}, &Member::rank);
  for (const Member& member : members) {
    if (member.rank != own.rank)
      MPI_Send(members.data(), table_bytes, MPI_BYTE, member.process, meeting.tag, MPI_COMM_WORLD);
  }
  return members;
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  if (type != ncclUint8 && type != ncclFloat32) fault("this NCCL type is not simulated");
  return count * (type == ncclUint8 ? 1 : sizeof(float));
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}
const char* ncclGetLastError(ncclComm_t /*communicator*/) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = library_version();
  return link_fault("missing") ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  const Meeting meeting{own_process(), 16 * own_process() + 2 * made++};
  std::memcpy(id->internal, &meeting, sizeof meeting);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  if (config->blocking != 0) fault("a blocking communicator is not simulated");
  if (any_call_made && library_version() >= NCCL_VERSION(2, 23, 0) && library_version() < NCCL_VERSION(2, 26, 0))
    fault("this version of NCCL crashes at a second non-blocking communicator");
  Meeting meeting{};
  std::memcpy(&meeting, id.internal, sizeof meeting);
  const uint64_t card = std::hash<std::string>()(fmt::format("{} {}", setting("NCCL_HOSTID"), current_card().number));
  const std::vector<Member> members = meet(meeting, {rank, own_process(), card}, size);
  std::set<uint64_t> cards;
  for (const Member& member : members) cards.insert(member.card);
  if (std::ssize(cards) < size) return ncclInvalidUsage;
  if (link_fault("error")) return ncclSystemError;
  communicators.push_back(std::make_unique<ncclComm>(ncclComm{rank, meeting.tag + 1, members}));
  *result = communicators.back().get();
  if (setting("NCCL_RUNTIME_CONNECT") == "0" && !(connect(*result, "tree") && connect(*result, "ring")))
    return ncclUnhandledCudaError;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  const bool busy = std::exchange(communicator->initializing, false) || communicator->not_yet_enqueued;
  if (communicator->not_yet_enqueued) std::exchange(communicator->not_yet_enqueued, nullptr)();
  *state = busy ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  communicator->aborted = true;
  return_library_memory(connection_bytes() * std::ssize(communicator->connections));
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  require_device_memory(buffer, bytes);
  const int process = communicator->members.at(peer).process;
  const auto begin = [=] {
    // With the IOMMU on, PCIe peer-to-peer copies can arrive as zeros.
    const bool corrupt = link_fault("zeros") || (link_fault("ring") && peer < communicator->rank - 1) ||
                         (link_fault("iommu") && setting("NCCL_P2P_LEVEL") != "NVL");
    return std::vector<Message>{
        {process, communicator->tag, true, corrupt ? room_for(bytes) : read_device(buffer, bytes)}};
  };
  const auto end = [=](const std::vector<Message>& sent) {
    if (setting("GPUSIM_LINK").empty() && sent[0].bytes != read_device(buffer, bytes))
      fault("a buffer changed while it was sent");
  };
  return submit(communicator, stream, "ncclSend", fmt::format("to {}", peer), {begin, end, {}});
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  require_device_memory(buffer, bytes);
  const int process = communicator->members.at(peer).process;
  const auto begin = [=] {
    // The data may arrive at any moment from here on.
    write_device(buffer, std::vector(room_for(bytes).size(), std::byte{poison}));
    return std::vector<Message>{{process, communicator->tag, false, room_for(bytes)}};
  };
  const auto end = [=](const std::vector<Message>& received) { write_device(buffer, received[0].bytes); };
  return submit(communicator, stream, "ncclRecv", fmt::format("from {}", peer), {begin, end, {}});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (type != ncclFloat32 || operation != ncclSum) fault("this reduction is not simulated");
  const size_t bytes = bytes_of(count, type);
  require_device_memory(input, bytes);
  require_device_memory(output, bytes);
  const auto begin = [=] {
    std::vector<Message> messages;
    for (const Member& member : communicator->members) {
      messages.push_back({member.process, communicator->tag, false, room_for(bytes)});
      messages.push_back({member.process, communicator->tag, true, read_device(input, bytes)});
    }
    return messages;
  };
  const auto end = [=](const std::vector<Message>& messages) {
    std::vector<std::byte> sum = room_for(bytes);
    for (const Message& message : messages) {
      if (message.outgoing || link_fault("sum")) continue;
      for (size_t i = 0; i < sum.size() / sizeof(float); ++i) {
        reinterpret_cast<float*>(sum.data())[i] += reinterpret_cast<const float*>(message.bytes.data())[i];
      }
    }
    write_device(output, sum);
  };
  return submit(communicator, stream, "ncclAllReduce", bytes > 1U << 20U ? "ring" : "tree", {begin, end, {}});
}
