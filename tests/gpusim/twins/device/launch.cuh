#pragma once

// The twin of kernels/cuda/device/launch.cuh, with the intrinsics that nvcc would supply.

#include <bit>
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
inline float __saturatef(float value) { return std::fmin(std::fmax(value, 0.0F), 1.0F); }
inline void atomicMax(uint32_t* address, uint32_t value) { *address = std::max(*address, value); }
#define rsqrtf(value) (1.0F / std::sqrt(value))
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (unsigned shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xffU) * (b >> shift & 0xffU);
  return sum;
}

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source) {
  struct Operands {
    T offered;
    unsigned source;
    T taken;
  } own{value, source % gpusim::lanes, {}};
  if (mask != 0xffffffffU) gpusim::fault("a shuffle of only some lanes is not simulated");
  const auto exchange = [](const std::array<void*, gpusim::lanes>& all) {
    for (void* operands : all) {
      auto* taker = static_cast<Operands*>(operands);
      taker->taken = static_cast<Operands*>(all[taker->source])->offered;
    }
  };
  gpusim::join_warp(exchange, &own);
  return own.taken;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline bool __any_sync(unsigned mask, bool vote) {
  if (mask != 0xffffffffU) gpusim::fault("a vote of only some lanes is not simulated");
  return gpusim::largest_in_warp(vote ? 1 : 0) != 0;
}

inline uint32_t __ballot_sync(unsigned mask, bool vote) {
  if (mask != 0xffffffffU) gpusim::fault("a vote of only some lanes is not simulated");
  uint32_t own = vote ? 1 : 0;
  const auto collect = [](const std::array<void*, gpusim::lanes>& all) {
    uint32_t votes = 0;
    for (size_t lane = 0; lane < all.size(); ++lane) votes |= *static_cast<uint32_t*>(all[lane]) << lane;
    for (void* result : all) *static_cast<uint32_t*>(result) = votes;
  };
  gpusim::join_warp(collect, &own);
  return own;
}

inline void __syncwarp() {
  gpusim::join_warp([](const std::array<void*, gpusim::lanes>& /*all*/) {}, nullptr);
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
