// The instructions as the PTX manual defines them. It calls lane / 4 the group, and lane % 4 the thread in it.

#include <cfloat>
#include <cmath>
#include <device/ptx.cuh>

#include "bf16.hpp"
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

float element_of(const uint32_t* registers, int i) { return gpusim::from_bf16(registers[i / 2] >> (16 * (i % 2))); }

void multiply_all(const std::array<void*, lanes>& all) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < lanes; ++lane) {
    const Product& own = *static_cast<Product*>(all[lane]);
    const int group = lane / 4;
    const int pair = 2 * (lane % 4);
    for (int i = 0; i < 8; ++i) a[group + (i / 2 % 2) * 8][pair + i % 2 + (i / 4) * 8] = element_of(own.a, i);
    for (int i = 0; i < 4; ++i) b[pair + i % 2 + (i / 2) * 8][group] = element_of(own.b, i);
  }
  float c[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      static_cast<Product*>(all[lane])->sums[i] += c[lane / 4 + (i / 2) * 8][2 * (lane % 4) + i % 2];
  }
}

}  // namespace

void copy_async(void* shared, const void* global) { gpusim::start_async_copy(shared, global); }
void wait_for_copies() { gpusim::finish_async_copies(); }

void load_matrices(uint32_t (&matrices)[4], const void* row) {
  load(load_all<false>, {matrices, static_cast<const uint16_t*>(row)});
}

void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  load(load_all<true>, {matrices, static_cast<const uint16_t*>(row)});
}

void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Product own{sums, a, {b0, b1}};
  gpusim::join_warp(multiply_all, &own);
}

float exp2(float x) {
  const float result = std::exp2(x);
  return result < FLT_MIN ? 0 : result;
}

}  // namespace pptrain::cuda::ptx
