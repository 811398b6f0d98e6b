#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/kernels/cuda_handles.hpp"

namespace pptrain::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorMemoryAllocation) {
    refuse("memory ran out while {}. Stop other programs on the GPU (hardware.device), or lower hardware.memory_limit",
           doing);
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    refuse("hardware.device: this build has no code for the GPU's architecture. Run tools/build on this machine");
  }
  fail("CUDA failed while {}: {}. Run `pptrain doctor` on this machine", doing, cudaGetErrorString(status));
}

Owned<cudaStream_t> make_stream(bool urgent) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "creating a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest), "creating a stream");
  return {stream, cudaStreamDestroy};
}

Event::Event(Timing timing) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timing == Timing::on ? cudaEventDefault : cudaEventDisableTiming),
        "creating an event");
  event_ = {event, cudaEventDestroy};
}

void Event::record(cudaStream_t stream) { check(cudaEventRecord(event_.get(), stream), "recording an event"); }

void Event::hold_back(cudaStream_t stream) const {
  check(cudaStreamWaitEvent(stream, event_.get(), 0), "ordering two streams");
}

double Event::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "reading a time");
  return milliseconds / 1e3;
}

void Event::wait_on_host() const {
  wait_until([&] {
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) check(status, "running kernels");
    return status == cudaSuccess;
  });
}

}  // namespace pptrain::cuda
