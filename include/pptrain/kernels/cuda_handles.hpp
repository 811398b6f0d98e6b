#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "pptrain/backend/backend.hpp"

namespace pptrain::cuda {

/// `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

/// Owns a handle of one of NVIDIA's libraries.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

/// An urgent stream's kernels start as soon as the device has room for them.
Owned<cudaStream_t> make_stream(bool urgent);
/// The stream that runs a CUDA backend's operations.
cudaStream_t stream_of(Backend& backend);

/// A place in a stream's work. Until it is first recorded, it counts as reached.
class Event {
 public:
  enum class Timing : uint8_t { off, on };
  Event() : Event(Timing::off) {}
  explicit Event(Timing timing);

  void record(cudaStream_t stream);
  void hold_back(cudaStream_t stream) const;
  void wait_on_host() const;
  /// Both have timing on, and have been reached.
  double seconds_since(const Event& earlier) const;

 private:
  Owned<cudaEvent_t> event_;
};

}  // namespace pptrain::cuda
