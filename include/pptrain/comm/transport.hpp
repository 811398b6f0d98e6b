#pragma once

#include "pptrain/backend/layout.hpp"
#include "pptrain/comm/world.hpp"

namespace pptrain {

/// A send or receive buffer on the device. Transfers and the backend's operations run concurrently, and wait for each
/// other only through `acquire` and `release`.
class TransferBuffer {
 public:
  explicit TransferBuffer(const Tensor& buffer) : buffer_(buffer) {}
  TransferBuffer(const TransferBuffer&) = delete;
  TransferBuffer& operator=(const TransferBuffer&) = delete;
  virtual ~TransferBuffer() = default;

  /// Both start after the operations before the last release. Two ranks must list their transfers in the same order.
  virtual void send(int64_t rows, int to_rank) = 0;
  virtual void receive(int64_t rows, int from_rank) = 0;

  /// Operations from here on wait for the last transfer.
  virtual void acquire() = 0;
  /// Transfers from here on wait for the operations so far.
  virtual void release() = 0;

  const Tensor& buffer() const { return buffer_; }

 private:
  Tensor buffer_;
};

/// Carries tensors between ranks.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::string description() const = 0;
  virtual std::unique_ptr<TransferBuffer> open(const Tensor& buffer) = 0;
  /// All ranks call it once, if there are replicas.
  virtual void join_replicas(const Layout& layout) = 0;
  /// Sums a [1, count] f32 tensor over the replicas, in order with the backend's operations.
  virtual void sum_replicas(const Tensor& tensor) = 0;
};

/// "NCCL 2.28.3", or why there is none.
std::string nccl_version();

/// Through host memory, for any backend.
std::unique_ptr<Transport> make_mpi_transport(const World& world, Backend& backend);
std::unique_ptr<Transport> make_nccl_transport(const World& world, Backend& cuda_backend);

}  // namespace pptrain
