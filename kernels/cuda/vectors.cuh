#pragma once

// Kernels move data 16 bytes at a time, and compute in fp32.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <device/launch.cuh>
#include <device/ptx.cuh>

#include "pptrain/base/expect.hpp"
#include "pptrain/base/random.hpp"

#define PPTRAIN_DEVICE __device__ __forceinline__

namespace pptrain::cuda {

constexpr int warp_size = 32;
constexpr unsigned all_lanes = 0xffffffffU;
constexpr int vector_size = 8;
constexpr float log2_e = 1.4426950408889634F;

PPTRAIN_DEVICE int lane() { return static_cast<int>(threadIdx.x % warp_size); }
PPTRAIN_DEVICE int warp() { return static_cast<int>(threadIdx.x / warp_size); }

/// bf16 or fp16. Kernels that wait for memory choose at run time, which costs them nothing and halves their number.
enum class Half : uint16_t {};

/// An address, with what its type leaves open.
template <class T>
struct Place {
  T* address;
  bool is_f16;

  PPTRAIN_DEVICE Place operator+(int64_t count) const { return {address + count, is_f16}; }
  PPTRAIN_DEVICE T& operator[](int64_t index) const { return address[index]; }
};

/// A tensor as a kernel sees it. A kernel that updates one in place takes it twice, once as const.
template <class T>
struct Rows {
  Rows(const Tensor& tensor = {})
      : data(tensor.empty() ? nullptr : static_cast<T*>(kernel_address(tensor))),
        stride(tensor.stride),
        is_f16(tensor.type == DType::f16) {
    expect(tensor.empty() || size_of(tensor.type) == sizeof(T), "a tensor of the kernel's type");
  }
  PPTRAIN_DEVICE Place<T> operator[](int64_t row) const { return {data + row * stride, is_f16}; }

  T* data;  ///< null for an empty tensor
  int64_t stride;
  bool is_f16;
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

PPTRAIN_DEVICE uint32_t pack(float first, float second, bool is_f16) {
  if (is_f16) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16U;
  }
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16U;
}

PPTRAIN_DEVICE float widen(uint16_t bits, bool is_f16) {
  return is_f16 ? __half2float(__half_raw{bits}) : __uint_as_float(uint32_t{bits} << 16U);
}

PPTRAIN_DEVICE uint4 load_bits(const void* address) { return *static_cast<const uint4*>(address); }
PPTRAIN_DEVICE void store_bits(void* address, const uint4& bits) { *static_cast<uint4*>(address) = bits; }

template <class T>
PPTRAIN_DEVICE Vector load(Place<T> place) {
  const uint4 low = load_bits(place.address);
  if constexpr (sizeof(T) == sizeof(Half)) {
    const uint32_t words[] = {low.x, low.y, low.z, low.w};
    return make_vector([&](int i) { return widen(words[i / 2] >> (16 * (i % 2)), place.is_f16); });
  } else {
    const uint4 high = load_bits(place.address + vector_size / 2);
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return make_vector([&](int i) {
      return std::is_integral_v<T> ? static_cast<float>(static_cast<int32_t>(words[i])) : __uint_as_float(words[i]);
    });
  }
}

PPTRAIN_DEVICE void store(Place<Half> place, const Vector& v) {
  const auto pair = [&](int i) { return pack(v[i], v[i + 1], place.is_f16); };
  store_bits(place.address, {pair(0), pair(2), pair(4), pair(6)});
}

PPTRAIN_DEVICE void store(Place<float> place, const Vector& v) {
  reinterpret_cast<float4*>(place.address)[0] = float4{v[0], v[1], v[2], v[3]};
  reinterpret_cast<float4*>(place.address)[1] = float4{v[4], v[5], v[6], v[7]};
}

PPTRAIN_DEVICE float load_one(Place<const Half> place) { return widen(static_cast<uint16_t>(place[0]), place.is_f16); }
PPTRAIN_DEVICE float load_one(Place<const float> place) { return place[0]; }
PPTRAIN_DEVICE void store_one(Place<Half> place, float value) {
  place[0] = static_cast<Half>(pack(value, 0, place.is_f16));
}
PPTRAIN_DEVICE void store_one(Place<float> place, float value) { place[0] = value; }

PPTRAIN_DEVICE Vector operator+(const Vector& a, const Vector& b) {
  return make_vector([&](int i) { return a[i] + b[i]; });
}

PPTRAIN_DEVICE Vector operator*(const Vector& a, const Vector& b) {
  return make_vector([&](int i) { return a[i] * b[i]; });
}

PPTRAIN_DEVICE Vector operator*(const Vector& a, float factor) {
  return make_vector([&](int i) { return a[i] * factor; });
}

PPTRAIN_DEVICE Vector operator-(const Vector& a, float amount) {
  return make_vector([&](int i) { return a[i] - amount; });
}

PPTRAIN_DEVICE float sum_of(const Vector& vector) {
  float sum = 0;
#pragma unroll
  for (const float value : vector.values) sum += value;
  return sum;
}

/// Magnitudes order like their bits, with NaN on top: it must reach the loss, not vanish into a code.
PPTRAIN_DEVICE uint32_t absmax_bits(const Vector& vector, uint32_t so_far = 0) {
#pragma unroll
  for (const float value : vector.values) {
    const uint32_t bits = __float_as_uint(value) & 0x7fffffffU;
    so_far = bits > so_far ? bits : so_far;
  }
  return so_far;
}

PPTRAIN_DEVICE float exponential(float x) { return ptx::exp2(x * log2_e); }
/// cap x tanh(x / cap), or x without a cap.
PPTRAIN_DEVICE float capped(float x, float cap) {
  return cap == 0 ? x : cap - __fdividef(2 * cap, 1 + exponential(__fdividef(2 * x, cap)));
}
/// The slope of `capped`, from its result.
PPTRAIN_DEVICE float slope_of_cap(float result, float cap) { return 1 - __fdividef(result * result, cap * cap); }

/// Bit i is set if the mask keeps column i of the vector at `column`.
PPTRAIN_DEVICE uint32_t kept_bits(const DropoutMask& mask, uint32_t token_key, uint32_t column) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < vector_size; ++i) {
    const uint64_t drawn = mask.draw(token_key, column / DropoutMask::group + i / DropoutMask::group);
    bits |= mask.keeps(drawn, i % DropoutMask::group) ? 1U << i : 0;
  }
  return bits;
}

PPTRAIN_DEVICE Vector where_kept(const Vector& values, uint32_t bits) {
  return make_vector([&](int i) { return (bits >> i & 1U) != 0 ? values[i] : 0; });
}

/// A matrix with a thread for each vector.
class Cells {
 public:
  static constexpr unsigned threads = 256;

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

  PPTRAIN_DEVICE Cell at(uint32_t index) const {
    return {index / per_row_, index % per_row_ * vector_size, index < count_};
  }
  /// The calling thread's cell number `turn` of `per_thread`.
  PPTRAIN_DEVICE Cell mine(int turn = 0, int per_thread = 1) const {
    return at((blockIdx.x * per_thread + turn) * threads + threadIdx.x);
  }

 private:
  uint32_t per_row_;
  uint32_t count_;
};

/// sums (16 x 8, f32) += a (16 x 16) x b (16 x 8), on the tensor cores.
template <bool is_f16>
PPTRAIN_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (is_f16 && ptx::is_turing()) {
    ptx::mma_k8(sums, a[0], a[1], b0);
    ptx::mma_k8(sums, a[2], a[3], b1);
  } else {
    ptx::mma<is_f16>(sums, a, b0, b1);
  }
}

}  // namespace pptrain::cuda
