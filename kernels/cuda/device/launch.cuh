#pragma once

// Every kernel is launched here, and gets all its shared memory here.

#include <cuda_runtime.h>

#include <type_traits>

#include "launch_shape.hpp"
#include "pptrain/kernels/cuda_handles.hpp"

namespace pptrain::cuda {

/// Every tensor passes here on its way into a kernel.
inline void* kernel_address(const Tensor& tensor) { return tensor.data; }

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, std::type_identity_t<Parameters>... arguments) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  if (shape.shared_bytes > 48 * kibibyte) {
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          shape.name);
  }
  void* addresses[] = {&arguments...};
  check(cudaLaunchKernel(function, shape.blocks, shape.threads, addresses, shape.shared_bytes, shape.stream),
        shape.name);
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

}  // namespace pptrain::cuda
