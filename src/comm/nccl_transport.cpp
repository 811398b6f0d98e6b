#include <nccl.h>

#include <cstring>
#include <optional>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/comm/transport.hpp"
#include "pptrain/kernels/cuda_handles.hpp"
#include "pptrain/kernels/nvidia_library.hpp"

#define NCCL(function) PPTRAIN_NVIDIA(nccl, function)

namespace pptrain {
namespace {

void check_nccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail("NCCL failed: {}. {} Run again with NCCL_DEBUG=WARN for details", NCCL(ncclGetErrorString)(result),
       NCCL(ncclGetLastError)(nullptr));
}

int loaded_version() {
  int version = 0;
  check_nccl(NCCL(ncclGetVersion)(&version));
  return version;
}

/// The ids that the leaders made, by rank. If NCCL fails on one rank here, all throw, and so stay in step.
std::vector<ncclUniqueId> exchange_ids(const World& world, bool is_leader) {
  ncclUniqueId own{};
  std::string problem;
  try {
    if (loaded_version() < cuda::oldest_nccl) {
      fail(
          "the newest library on {} is {}, which can crash or take memory on GPU 0. Install 2.26 or later, as with "
          "`pip install --upgrade nvidia-nccl-cu{}`",
          host_name(), nccl_version(), CUDART_VERSION / 1000);
    }
    if (is_leader) check_nccl(NCCL(ncclGetUniqueId)(&own));
  } catch (const std::exception& error) {
    problem = error.what();
  }
  std::vector<ncclUniqueId> ids;
  for (const std::string& offer : world.all_gather(std::string(own.internal, sizeof own) + problem)) {
    if (offer.size() > sizeof own) fail("{}", offer.substr(sizeof own));
    std::memcpy(&ids.emplace_back(), offer.data(), sizeof own);
  }
  return ids;
}

/// It never blocks, so that a wait for it can be given up.
class NcclCommunicator {
 public:
  NcclCommunicator(const ncclUniqueId& id, int rank, int size, std::optional<int> most_blocks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (most_blocks) config.maxCTAs = *most_blocks;
    ncclComm_t handle = nullptr;
    check_nccl(NCCL(ncclCommInitRankConfig)(&handle, size, id, rank, &config));
    // Unlike ncclCommDestroy, this also ends kernels that wait for a peer.
    handle_ = {handle, NCCL(ncclCommAbort)};
  }

  /// Returns once `start` has put its kernel on the stream, so that an event recorded next comes after it.
  template <class Start>
  void enqueue(const Start& start) const {
    settle();
    check_nccl(start(handle_.get()));
    settle();
  }

 private:
  void settle() const {
    wait_until([&] {
      ncclResult_t state = ncclSuccess;
      check_nccl(NCCL(ncclCommGetAsyncError)(handle_.get(), &state));
      check_nccl(state);
      return state == ncclSuccess;
    });
  }

  cuda::Owned<ncclComm_t> handle_;
};

class NcclTransferBuffer final : public TransferBuffer {
 public:
  NcclTransferBuffer(const Tensor& buffer, const NcclCommunicator& links, cudaStream_t transfers,
                     cudaStream_t operations)
      : TransferBuffer(buffer), links_(links), transfers_(transfers), operations_(operations) {}

  void send(int64_t rows, int to_rank) override { transfer(NCCL(ncclSend), rows, to_rank); }
  void receive(int64_t rows, int from_rank) override { transfer(NCCL(ncclRecv), rows, from_rank); }
  void acquire() override { transferred_.hold_back(operations_); }
  void release() override { released_.record(operations_); }

 private:
  template <class Function>
  void transfer(Function start, int64_t rows, int peer) {
    released_.hold_back(transfers_);
    links_.enqueue([&](ncclComm_t links) {
      return start(buffer().data, buffer().top(rows).bytes(), ncclUint8, peer, links, transfers_);
    });
    transferred_.record(transfers_);
  }

  const NcclCommunicator& links_;
  cudaStream_t transfers_;
  cudaStream_t operations_;
  cuda::Event released_;
  cuda::Event transferred_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(const World& world, Backend& backend)
      : world_(world),
        operations_(cuda::stream_of(backend)),
        links_(exchange_ids(world, world.is_root())[0], world.rank(), world.size(), link_blocks) {}

  std::string description() const override { return nccl_version(); }

  std::unique_ptr<TransferBuffer> open(const Tensor& buffer) override {
    return std::make_unique<NcclTransferBuffer>(buffer, links_, transfers_.get(), operations_);
  }

  void join_replicas(const Layout& layout) override {
    const int replica = layout.replica_of(world_.rank());
    const int leader = layout.rank_of(0, layout.stage_of(world_.rank()));
    replicas_.emplace(exchange_ids(world_, replica == 0)[leader], replica, layout.replicas, std::nullopt);
  }

  // A stage has acquired all its transfer buffers by now, so the two communicators never run at the same time.
  void sum_replicas(const Tensor& tensor) override {
    replicas_->enqueue([&](ncclComm_t replicas) {
      return NCCL(ncclAllReduce)(tensor.data, tensor.data, tensor.count(), ncclFloat32, ncclSum, replicas, operations_);
    });
  }

 private:
  // A transfer occupies its thread blocks while it waits for the peer, and takes those SMs from concurrent matmuls.
  static constexpr int link_blocks = 2;

  const World& world_;
  cudaStream_t operations_;
  cuda::Owned<cudaStream_t> transfers_ = cuda::make_stream(true);
  NcclCommunicator links_;
  std::optional<NcclCommunicator> replicas_;
};

}  // namespace

std::string nccl_version() {
  try {
    const int version = loaded_version();
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  } catch (const std::exception&) {
    return "NCCL not found";
  }
}

std::unique_ptr<Transport> make_nccl_transport(const World& world, Backend& cuda_backend) {
  return std::make_unique<NcclTransport>(world, cuda_backend);
}

}  // namespace pptrain
