#include "staging.hpp"

#include <algorithm>
#include <cstring>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain::cuda {

DeviceMemory pin_host_memory(int64_t bytes) {
  void* pinned = nullptr;
  const cudaError_t status = cudaHostAlloc(&pinned, bytes, cudaHostAllocDefault);
  if (status == cudaErrorMemoryAllocation) {
    refuse("cannot pin {} of host memory. Free some, or set hardware.offload_inputs = false", format_bytes(bytes));
  }
  check(status, "pinning host memory");
  return {static_cast<std::byte*>(pinned), cudaFreeHost};
}

Staging::Staging(cudaStream_t stream) : stream_(stream), pinned_(pin_host_memory(page_count * page_bytes)) {}

std::span<std::byte> Staging::take(size_t bytes) {
  if (used_ == page_bytes) {
    page_free_[page_].record(stream_);
    page_ = (page_ + 1) % page_count;
    page_free_[page_].wait_on_host();
    used_ = 0;
  }
  const std::span room(pinned_.get() + page_ * page_bytes + used_, std::min(bytes, page_bytes - used_));
  used_ += round_up(std::ssize(room), 256);
  return room;
}

void Staging::upload(std::span<const std::byte> host, std::byte* device) {
  for (size_t done = 0; done < host.size();) {
    const std::span room = take(host.size() - done);
    std::memcpy(room.data(), &host[done], room.size());
    check(cudaMemcpyAsync(device + done, room.data(), room.size(), cudaMemcpyHostToDevice, stream_), "uploading");
    done += room.size();
  }
}

void Staging::download(const std::byte* device, std::span<std::byte> host) {
  for (size_t done = 0; done < host.size();) {
    const std::span room = take(host.size() - done);
    check(cudaMemcpyAsync(room.data(), device + done, room.size(), cudaMemcpyDeviceToHost, stream_), "downloading");
    downloaded_.record(stream_);
    downloaded_.wait_on_host();
    std::memcpy(&host[done], room.data(), room.size());
    done += room.size();
  }
}

}  // namespace pptrain::cuda
