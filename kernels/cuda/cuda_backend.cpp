#include "cuda_backend.hpp"

#include <nvtx3/nvToolsExt.h>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {

std::unique_ptr<Backend> make_cuda_backend(const Gpu& gpu) {
  if (gpu.architecture < 75) {
    refuse(
        "hardware.device: GPU {} ({}) is sm_{}, and pptrain has no code for cards before sm_75 (T4, RTX 20). "
        "Leave it out with CUDA_VISIBLE_DEVICES",
        gpu.index, gpu.name, gpu.architecture);
  }
  const cudaError_t status = cudaSetDevice(gpu.index);
  if (status == cudaErrorMemoryAllocation || status == cudaErrorDevicesUnavailable) {
    refuse(
        "hardware.device: another process has filled or locked GPU {} ({}). `nvidia-smi` lists it; stop it, or choose "
        "other cards with CUDA_VISIBLE_DEVICES",
        gpu.index, gpu.name);
  }
  cuda::check(status, "opening the GPU");
  return std::make_unique<cuda::CudaBackend>(gpu);
}

namespace cuda {
namespace {

DeviceMemory allocate_on_device(int64_t bytes) {
  void* block = nullptr;
  check(cudaMalloc(&block, bytes), fmt::format("allocating {}", format_bytes(bytes)).c_str());
  return {static_cast<std::byte*>(block), cudaFree};
}

/// Each has a stream of its own, so that the link can carry both directions at once.
class CudaCopyStream final : public CopyStream {
 public:
  explicit CudaCopyStream(cudaStream_t operations) : operations_(operations) {}

  void copy(const Tensor& from, const Tensor& to) override {
    ready_.record(operations_);
    ready_.hold_back(copies_.get());
    check(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault, copies_.get()), "offloading");
    copied_.record(copies_.get());
  }
  void acquire() override { copied_.hold_back(operations_); }

 private:
  cudaStream_t operations_;
  Owned<cudaStream_t> copies_ = make_stream(false);
  Event ready_;
  Event copied_;
};

}  // namespace

cudaStream_t stream_of(Backend& backend) { return dynamic_cast<CudaBackend&>(backend).stream(); }

CudaBackend::CudaBackend(Gpu gpu)
    : gpu_(std::move(gpu)),
      stream_(make_stream(false)),
      staging_(stream()),
      workspace_(allocate_on_device(workspace_bytes)),
      matmul_(stream(), {workspace_.get(), workspace_bytes}) {
  started_.record(stream());
}

std::string CudaBackend::description() const {
  return fmt::format("GPU {} ({}, sm_{}, {})", gpu_.index, gpu_.name, gpu_.architecture,
                     format_bytes(gpu_.total_bytes));
}

int64_t CudaBackend::free_bytes() const {
  size_t available = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&available, &total), "reading the free memory");
  return static_cast<int64_t>(available);
}

DeviceMemory CudaBackend::allocate(int64_t bytes) { return allocate_on_device(bytes); }

std::unique_ptr<CopyStream> CudaBackend::make_copy_stream() { return std::make_unique<CudaCopyStream>(stream()); }

void CudaBackend::upload(const void* source, const Tensor& destination) {
  expect(destination.dense(), "a dense tensor");
  staging_.upload(std::span(static_cast<const std::byte*>(source), destination.bytes()), destination.data);
}

void CudaBackend::download(const Tensor& source, void* destination) {
  expect(source.dense(), "a dense tensor");
  staging_.download(source.data, std::span(static_cast<std::byte*>(destination), source.bytes()));
}

void CudaBackend::finish() {
  finished_.record(stream());
  finished_.wait_on_host();
}

Timestamp CudaBackend::stamp() {
  const auto event = std::make_shared<Event>(Event::Timing::on);
  event->record(stream());
  return [this, event] { return event->seconds_since(started_); };
}

void CudaBackend::name_range(const std::string& name) {
  if (std::exchange(in_range_, !name.empty())) nvtxRangePop();
  if (in_range_) nvtxRangePushA(name.c_str());
}

void CudaBackend::copy(const Tensor& from, const Tensor& to) {
  expect(from.dense() && to.dense(), "dense tensors");
  check(cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDeviceToDevice, stream()), "copying");
}

void CudaBackend::zero(const Tensor& tensor) {
  expect(tensor.dense(), "a dense tensor");
  if (tensor.bytes() > 0) check(cudaMemsetAsync(tensor.data, 0, tensor.bytes(), stream()), "clearing memory");
}

}  // namespace cuda
}  // namespace pptrain
