#pragma once

// Kernels move data 16 bytes at a time, and compute in fp32.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <device/launch.cuh>
#include <device/ptx.cuh>

#include "pptrain/core/expect.hpp"

#define PPTRAIN_DEVICE __device__ __forceinline__

namespace pptrain::cuda {

using Bf16 = __nv_bfloat16;

constexpr int warp_size = 32;
constexpr unsigned all_lanes = 0xffffffffU;
constexpr int vector_size = 8;
constexpr float log2_e = 1.4426950408889634F;

/// A tensor as a kernel sees it.
template <class T>
struct Rows {
  Rows(const Tensor& tensor) : data(tensor.row<T>()), stride(tensor.stride) {
    expect(size_of(tensor.type) == sizeof(T), "a tensor of the kernel's type");
  }
  PPTRAIN_DEVICE T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

struct Vector {
  float values[vector_size];

  PPTRAIN_DEVICE float& operator[](int i) { return values[i]; }
  PPTRAIN_DEVICE float operator[](int i) const { return values[i]; }
};

template <class Function>
PPTRAIN_DEVICE Vector make_vector(const Function& value_at) {
  Vector result;
#pragma unroll
  for (int i = 0; i < vector_size; ++i) result[i] = value_at(i);
  return result;
}

PPTRAIN_DEVICE uint32_t pack(float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16U;
}

PPTRAIN_DEVICE uint4 pack(const Vector& v) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

PPTRAIN_DEVICE uint16_t half_word(const uint4& packed, int i) {
  const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
  return words[i / 2] >> (16 * (i % 2));
}

PPTRAIN_DEVICE Vector unpack(const uint4& packed) {
  return make_vector([&](int i) { return __uint_as_float(uint32_t{half_word(packed, i)} << 16U); });
}

PPTRAIN_DEVICE uint4 load_bits(const void* address) { return *static_cast<const uint4*>(address); }
PPTRAIN_DEVICE void store_bits(void* address, const uint4& bits) { *static_cast<uint4*>(address) = bits; }

PPTRAIN_DEVICE Vector load(const Bf16* address) { return unpack(load_bits(address)); }

PPTRAIN_DEVICE Vector load(const __half* address) {
  const uint4 packed = load_bits(address);
  return make_vector([&](int i) { return __half2float(__half_raw{half_word(packed, i)}); });
}

PPTRAIN_DEVICE Vector load(const float* address) {
  const float4 low = reinterpret_cast<const float4*>(address)[0];
  const float4 high = reinterpret_cast<const float4*>(address)[1];
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

PPTRAIN_DEVICE void store(Bf16* address, const Vector& vector) { store_bits(address, pack(vector)); }

PPTRAIN_DEVICE void store(float* address, const Vector& v) {
  reinterpret_cast<float4*>(address)[0] = float4{v[0], v[1], v[2], v[3]};
  reinterpret_cast<float4*>(address)[1] = float4{v[4], v[5], v[6], v[7]};
}

PPTRAIN_DEVICE Vector operator+(const Vector& a, const Vector& b) {
  return make_vector([&](int i) { return a[i] + b[i]; });
}

PPTRAIN_DEVICE Vector operator*(const Vector& a, const Vector& b) {
  return make_vector([&](int i) { return a[i] * b[i]; });
}

PPTRAIN_DEVICE Vector operator*(const Vector& a, float factor) {
  return make_vector([&](int i) { return a[i] * factor; });
}

PPTRAIN_DEVICE float dot(const Vector& a, const Vector& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < vector_size; ++i) sum += a[i] * b[i];
  return sum;
}

PPTRAIN_DEVICE float exponential(float x) { return ptx::exp2(x * log2_e); }

/// A matrix with a thread for each vector.
class Cells {
 public:
  struct Cell {
    uint32_t row;
    uint32_t column;
    bool exists;
  };

  Cells(int64_t rows, int64_t columns) : per_row_(columns / vector_size), count_(rows * per_row_) {
    expect(columns % vector_size == 0 && rows * per_row_ <= INT32_MAX, "a matrix that a grid can cover");
  }
  explicit Cells(const Tensor& tensor) : Cells(tensor.rows, tensor.columns) {}

  LaunchShape shape(const char* name, cudaStream_t stream, int per_thread = 1, size_t shared_bytes = 0) const {
    return {name, stream, static_cast<unsigned>(divide_up(count_, int64_t{threads} * per_thread)), threads,
            shared_bytes};
  }

  /// The calling thread's cell number `turn` of `per_thread`.
  PPTRAIN_DEVICE Cell mine(int turn = 0, int per_thread = 1) const {
    const uint32_t index = (blockIdx.x * per_thread + turn) * threads + threadIdx.x;
    return {index / per_row_, index % per_row_ * vector_size, index < count_};
  }

 private:
  static constexpr unsigned threads = 256;

  uint32_t per_row_;
  uint32_t count_;
};

}  // namespace pptrain::cuda
