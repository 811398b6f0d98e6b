#pragma once

// The twin of kernels/cuda/device/launch.cuh, with the intrinsics that nvcc would supply.

#include <cmath>
#include <cstring>
#include <type_traits>

#include "counters.hpp"
#include "fault.hpp"
#include "launch_shape.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "pptrain/kernels/cuda_handles.hpp"
#include "streams.hpp"
#include "threads.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#undef __launch_bounds__
#define __launch_bounds__(...)

inline void __syncthreads() { gpusim::wait_at_barrier(); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline void atomicMax(uint32_t* address, uint32_t value) { *address = std::max(*address, value); }
#define rsqrtf(value) (1.0F / std::sqrt(value))

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  struct Operands {
    T offered;
    int distance;
    T taken;
  } own{value, distance, {}};
  if (mask != 0xffffffffU) gpusim::fault("a shuffle of only some lanes is not simulated");
  const auto exchange = [](const std::array<void*, gpusim::lanes>& all) {
    for (size_t lane = 0; lane < all.size(); ++lane) {
      auto* taker = static_cast<Operands*>(all[lane]);
      taker->taken = static_cast<Operands*>(all.at(lane ^ taker->distance))->offered;
    }
  };
  gpusim::join_warp(exchange, &own);
  return own.taken;
}
// NOLINTEND(bugprone-reserved-identifier)

namespace gpusim {

/// A kernel could read host memory here without a fault, so its pointers are checked.
template <class Argument>
void check_argument(const Argument& argument) {
  if constexpr (std::is_pointer_v<Argument>) require_device_memory(argument, 1);
}

}  // namespace gpusim

namespace pptrain::cuda {

inline void* kernel_address(const Tensor& tensor) {
  gpusim::require_device_memory(tensor.data,
                                ((tensor.rows - 1) * tensor.stride + tensor.columns) * size_of(tensor.type));
  gpusim::counters().bytes_of_next_launch += tensor.bytes();
  return tensor.data;
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, std::type_identity_t<Parameters>... arguments) {
  if (gpusim::current_card().architecture < 75 || gpusim::current_card().architecture > 129) {
    check(cudaErrorNoKernelImageForDevice, shape.name);
  }
  const char* outer = std::exchange(gpusim::running(), shape.name);
  gpusim::check_launch_limits(shape.blocks, shape.threads, shape.shared_bytes);
  (gpusim::check_argument(arguments), ...);
  gpusim::running() = outer;
  gpusim::note_launch(std::to_string(reinterpret_cast<uintptr_t>(kernel)), shape.name);
  gpusim::enqueue_work(shape.stream, shape.name, [=] {
    gpusim::run_grid(shape.blocks, shape.threads, shape.shared_bytes, [&] { kernel(arguments...); });
  });
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(gpusim::shared_block());
}

}  // namespace pptrain::cuda
