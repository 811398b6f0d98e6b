#pragma once

#include <device/launch.cuh>
#include <device/ptx.cuh>
#include <vector>

#include "pptrain/kernels/cuda.hpp"

namespace gpusim::testing {

/// A backend with a block of numbers on its device.
struct Device {
  explicit Device(int64_t count)
      : backend(pptrain::make_cuda_backend(pptrain::visible_gpus()[0])),
        memory(backend->allocate(4 * count)),
        tensor{memory.get(), pptrain::DType::f32, 1, count, count} {}

  float* data() const { return tensor.row<float>(); }
  cudaStream_t stream() const { return pptrain::cuda::stream_of(*backend); }
  std::vector<float> read() const {
    std::vector<float> values(tensor.columns);
    backend->download(tensor, values.data());
    return values;
  }
  std::vector<float> run(void (*kernel)(float*), unsigned threads, size_t shared_bytes = 0) const {
    pptrain::cuda::launch(kernel, {"a test", stream(), 1, threads, shared_bytes}, data());
    return read();
  }

  std::unique_ptr<pptrain::Backend> backend;
  pptrain::DeviceMemory memory;
  pptrain::Tensor tensor;
};

}  // namespace gpusim::testing
