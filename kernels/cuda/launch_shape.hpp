#pragma once

#include <cuda_runtime_api.h>

namespace pptrain::cuda {

struct LaunchShape {
  const char* name;
  cudaStream_t stream;
  dim3 blocks;
  unsigned threads;
  size_t shared_bytes = 0;
};

}  // namespace pptrain::cuda
