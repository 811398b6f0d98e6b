// The instructions as the PTX manual defines them. It calls lane / 4 the group, and lane % 4 the thread in it.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <device/launch.cuh>
#include <device/ptx.cuh>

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

}  // namespace

bool is_turing() { return gpusim::current_card().architecture < 80; }

void copy_async(void* shared, const void* global) {
  require_ampere("cp.async");
  gpusim::start_async_copy(shared, global);
}

void wait_for_copies() {
  require_ampere("cp.async");
  gpusim::finish_async_copies();
}

void exchange(float (&values)[8], int distance) {
  std::ranges::copy(__shfl_xor_sync(0xffffffffU, std::to_array(values), distance), values);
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

void mma_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  Product own{sums, a, {b, 0}};
  gpusim::join_warp(multiply_all<true, 8>, &own);
}

float exp2(float x) {
  const float result = std::exp2(x);
  return result < FLT_MIN ? 0 : result;
}

}  // namespace pptrain::cuda::ptx
