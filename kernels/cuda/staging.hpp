#pragma once

#include <array>

#include "pptrain/kernels/cuda_handles.hpp"

namespace pptrain::cuda {

DeviceMemory pin_host_memory(int64_t bytes);

/// Pinned host memory for copies, which from other memory would make the host wait for the whole stream.
/// It is used page by page in a circle, so an upload waits only for copies that lie a full circle back.
class Staging {
 public:
  explicit Staging(cudaStream_t stream);

  void upload(std::span<const std::byte> host, std::byte* device);
  void download(const std::byte* device, std::span<std::byte> host);

 private:
  static constexpr size_t page_bytes = 16 * mebibyte;
  static constexpr size_t page_count = 8;

  /// Room for the start of a copy of `bytes`.
  std::span<std::byte> take(size_t bytes);

  cudaStream_t stream_;
  DeviceMemory pinned_;
  std::array<Event, page_count> page_free_;
  Event downloaded_;
  size_t page_ = 0;
  size_t used_ = 0;
};

}  // namespace pptrain::cuda
