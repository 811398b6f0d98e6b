// The instructions as the PTX manual defines them. It calls lane / 4 the group, and lane % 4 the thread in it.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <device/launch.cuh>
#include <device/ptx.cuh>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "fault.hpp"
#include "machine.hpp"
#include "threads.hpp"

namespace pptrain::cuda::ptx {
namespace {

using gpusim::lanes;

struct MatrixLoad {
  uint32_t* registers;
  const uint16_t* row;
};

template <bool transposed>
void load_all(const std::array<void*, lanes>& all) {
  const auto element = [&](int matrix, int row, int column) -> uint32_t {
    if (transposed) std::swap(row, column);
    return static_cast<MatrixLoad*>(all[8 * matrix + row])->row[column];
  };
  for (int lane = 0; lane < lanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      static_cast<MatrixLoad*>(all[lane])->registers[matrix] =
          element(matrix, lane / 4, 2 * (lane % 4)) | element(matrix, lane / 4, 2 * (lane % 4) + 1) << 16U;
    }
  }
}

void load(gpusim::WarpOperation operation, MatrixLoad own) {
  gpusim::require_shared_vector(own.row);
  gpusim::join_warp(operation, &own);
}

struct Product {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <bool is_f16>
float element_of(const uint32_t* registers, int i) {
  static const std::vector<float> halves = [] {
    std::vector<float> all(1U << 16U);
    for (size_t bits = 0; bits < all.size(); ++bits) all[bits] = __half2float(__half_raw{static_cast<uint16_t>(bits)});
    return all;
  }();
  const uint16_t bits = registers[i / 2] >> (16 * (i % 2));
  return is_f16 ? halves[bits] : std::bit_cast<float>(uint32_t{bits} << 16U);
}

void require_ampere(const char* instruction) {
  if (is_turing()) gpusim::fault("{} needs sm_80", instruction);
}

/// The fragments of depth 8 are the first halves of those of depth 16.
template <bool is_f16, int depth>
void multiply_all(const std::array<void*, lanes>& all) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < lanes; ++lane) {
    const Product& own = *static_cast<Product*>(all[lane]);
    const int group = lane / 4;
    const int pair = 2 * (lane % 4);
    for (int i = 0; i < depth / 2; ++i)
      a[group + (i / 2 % 2) * 8][pair + i % 2 + (i / 4) * 8] = element_of<is_f16>(own.a, i);
    for (int i = 0; i < depth / 4; ++i) b[pair + i % 2 + (i / 2) * 8][group] = element_of<is_f16>(own.b, i);
  }
  float c[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      static_cast<Product*>(all[lane])->sums[i] += c[lane / 4 + (i / 2) * 8][2 * (lane % 4) + i % 2];
  }
}

struct Int8Product {
  int32_t* sums;
  const uint32_t* a;
  uint32_t b[2];
};

/// A register holds four neighbouring steps of the sum.
void multiply_all_int8(const std::array<void*, lanes>& all) {
  int8_t a[16][32];
  int8_t b_transposed[8][32];
  for (int lane = 0; lane < lanes; ++lane) {
    const Int8Product& own = *static_cast<Int8Product*>(all[lane]);
    for (int i = 0; i < 4; ++i) std::memcpy(&a[lane / 4 + i % 2 * 8][lane % 4 * 4 + i / 2 * 16], &own.a[i], 4);
    for (int i = 0; i < 2; ++i) std::memcpy(&b_transposed[lane / 4][lane % 4 * 4 + i * 16], &own.b[i], 4);
  }
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int32_t sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b_transposed[2 * (lane % 4) + i % 2][k];
      static_cast<Int8Product*>(all[lane])->sums[i] += sum;
    }
  }
}

template <bool is_f16>
uint32_t rounded_pair(float low, float high) {
  const auto bits = [](float value) -> uint32_t {
    return is_f16 ? __half_raw(__float2half_rn(value)).x : __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
  };
  return bits(low) | bits(high) << 16U;
}

/// The manual promises sums in at least half precision. These are rounded once, at the end.
template <int depth>
void multiply_to_f16(uint32_t (&pairs)[2], const uint32_t* a, uint32_t b0, uint32_t b1) {
  float sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = element_of<true>(pairs, i);
  Product own{sums, a, {b0, b1}};
  gpusim::join_warp(multiply_all<true, depth>, &own);
  pairs[0] = rounded_pair<true>(sums[0], sums[1]);
  pairs[1] = rounded_pair<true>(sums[2], sums[3]);
}

/// Not 0, so that an offset which is mistaken for an address misses.
constexpr uint32_t first_shared_address = 1024;

}  // namespace

uint32_t shared_address(const void* pointer) {
  return first_shared_address + (static_cast<const char*>(pointer) - static_cast<char*>(gpusim::shared_block()));
}

void* shared_pointer(uint32_t address) {
  return static_cast<char*>(gpusim::shared_block()) + (int64_t{address} - first_shared_address);
}

bool is_turing() { return gpusim::current_card().architecture < 80; }

void copy_async(void* shared, const void* global) {
  require_ampere("cp.async");
  gpusim::start_async_copy(shared, global);
}

void copy_word_async(void* shared, const void* global) {
  require_ampere("cp.async");
  gpusim::start_async_copy(shared, global, sizeof(uint32_t));
}

void copy_async_or_zero(uint32_t shared, const void* global, bool exists) {
  require_ampere("cp.async");
  gpusim::start_async_copy(shared_pointer(shared), exists ? std::optional(global) : std::nullopt);
}

void copy_async_if(bool condition, void* shared, const void* global) {
  if (condition) copy_async(shared, global);
}

void wait_for_copies() {
  commit_copies();
  wait_for_groups(0);
}

void commit_copies() {
  require_ampere("cp.async");
  gpusim::commit_async_copies();
}

void wait_for_groups(int pending) {
  require_ampere("cp.async");
  gpusim::finish_async_copies(pending);
}

void meet_other_warps() { gpusim::wait_at_barrier(); }

void store_if(bool condition, void* global, uint2 value) {
  if (!condition) return;
  if (reinterpret_cast<uintptr_t>(global) % sizeof(value) != 0) gpusim::fault("a misaligned store");
  *static_cast<uint2*>(global) = value;
}

uint32_t transpose(uint32_t matrix) {
  const auto transpose_all = [](const std::array<void*, lanes>& all) {
    uint16_t rows[8][8];
    for (int i = 0; i < 64; ++i) rows[i / 8][i % 8] = *static_cast<uint32_t*>(all[i / 2]) >> (16 * (i % 2));
    for (int lane = 0; lane < lanes; ++lane) {
      const int pair = 2 * (lane % 4);
      *static_cast<uint32_t*>(all[lane]) = rows[pair][lane / 4] | uint32_t{rows[pair + 1][lane / 4]} << 16U;
    }
  };
  gpusim::join_warp(transpose_all, &matrix);
  return matrix;
}

void load_matrices(uint32_t (&matrices)[4], const void* row) {
  load(load_all<false>, {matrices, static_cast<const uint16_t*>(row)});
}

void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  load(load_all<true>, {matrices, static_cast<const uint16_t*>(row)});
}

template <bool is_f16>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_ampere("mma.m16n8k16");
  Product own{sums, a, {b0, b1}};
  gpusim::join_warp(multiply_all<is_f16, 16>, &own);
}
template void mma<false>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<true>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

void mma_int8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_ampere("mma.m16n8k32");
  Int8Product own{sums, a, {b0, b1}};
  gpusim::join_warp(multiply_all_int8, &own);
}

void mma_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  Product own{sums, a, {b, 0}};
  gpusim::join_warp(multiply_all<true, 8>, &own);
}

void mma_to_f16(uint32_t (&sums)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_ampere("mma.m16n8k16");
  multiply_to_f16<16>(sums, a, b0, b1);
}

void mma_k8_to_f16(uint32_t (&sums)[2], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  multiply_to_f16<8>(sums, a, b, 0);
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (unsigned i = 0; i < 4; ++i) {
    const uint32_t choice = selector >> (4 * i);
    const uint32_t byte = (uint64_t{high} << 32U | low) >> (8 * (choice & 7U)) & 0xffU;
    result |= ((choice & 8U) != 0 ? (byte >> 7U) * 0xffU : byte) << (8 * i);
  }
  return result;
}

template <bool is_f16>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if (!is_f16) require_ampere("fma.bf16x2");
  const auto product = [&](int i) { return element_of<is_f16>(&a, i) * element_of<is_f16>(&b, i); };
  return rounded_pair<is_f16>(product(0), product(1));
}
template uint32_t multiply_pairs<false>(uint32_t, uint32_t);
template uint32_t multiply_pairs<true>(uint32_t, uint32_t);

uint32_t warp_max(uint32_t value) { return gpusim::largest_in_warp(value); }

float max_magnitude(float a, float b) {
  return std::isnan(a) || std::isnan(b) ? NAN : std::max(std::abs(a), std::abs(b));
}

float reciprocal(float x) {
  const auto flushed = [](float value) { return std::abs(value) < FLT_MIN ? std::copysign(0.0F, value) : value; };
  return flushed(1 / flushed(x));
}

float exp2(float x) {
  const float result = std::exp2(x);
  return result < FLT_MIN ? 0 : result;
}

}  // namespace pptrain::cuda::ptx
