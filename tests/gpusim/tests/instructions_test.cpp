// The simulator's instructions against the PTX manual's tables, which are written out here in the manual's own terms.

#include <doctest/doctest.h>

#include "device.hpp"
#include "vectors.cuh"

using namespace pptrain::cuda;
using gpusim::testing::Device;

namespace {

struct Place {
  int row;
  int column;
};

int group_id(int lane) { return lane >> 2; }
int thread_in_group(int lane) { return lane % 4; }

Place place_in_a(int lane, int i) {
  const bool upper = i < 2 || (i >= 4 && i < 6);
  return {upper ? group_id(lane) : group_id(lane) + 8, thread_in_group(lane) * 2 + (i & 1) + (i >= 4 ? 8 : 0)};
}
Place place_in_b(int lane, int i) { return {thread_in_group(lane) * 2 + (i & 1) + (i >= 2 ? 8 : 0), group_id(lane)}; }
Place place_in_c(int lane, int i) {
  return {i < 2 ? group_id(lane) : group_id(lane) + 8, thread_in_group(lane) * 2 + (i & 1)};
}

// Small whole numbers, exact in bf16, with no symmetry that could hide a swap.
float a_at(Place p) { return static_cast<float>((p.row * 7 + p.column * p.column * 3 + p.row * p.column) % 23 - 11); }
float b_at(Place p) { return static_cast<float>((p.row * p.row * 5 + p.column * 11 + p.row * p.column) % 19 - 9); }

uint32_t two_bf16(float low, float high) { return __float_as_uint(low) >> 16U | __float_as_uint(high); }

void mma_kernel(float* result) {
  const int lane = static_cast<int>(threadIdx.x);
  const auto a = [&](int i) { return two_bf16(a_at(place_in_a(lane, i)), a_at(place_in_a(lane, i + 1))); };
  const auto b = [&](int i) { return two_bf16(b_at(place_in_b(lane, i)), b_at(place_in_b(lane, i + 1))); };
  float sums[4] = {1000, 1000, 1000, 1000};
  ptx::mma<false>(sums, {a(0), a(2), a(4), a(6)}, b(0), b(2));
  for (int i = 0; i < 4; ++i) result[place_in_c(lane, i).row * 8 + place_in_c(lane, i).column] = sums[i];
}

/// "Matrix Fragments for mma.m16n8k8" has tables of its own.
void mma_k8_kernel(float* result) {
  const int group = group_id(lane());
  const int pair = thread_in_group(lane()) * 2;
  const auto a = [&](int row) { return pack(a_at({row, pair}), a_at({row, pair + 1}), true); };
  float sums[4] = {};
  ptx::mma_k8(sums, a(group), a(group + 8), pack(b_at({pair, group}), b_at({pair + 1, group}), true));
  for (int i = 0; i < 4; ++i) result[place_in_c(lane(), i).row * 8 + place_in_c(lane(), i).column] = sums[i];
}

void check_matmul_shapes(void (*kernel)(float*), int depth, float start) {
  CAPTURE(depth);
  const std::vector<float> result = Device(128).run(kernel, 32);
  for (int i = 0; i < 128; ++i) {
    float wanted = start;
    for (int k = 0; k < depth; ++k) wanted += a_at({i / 8, k}) * b_at({k, i % 8});
    CHECK(result[i] == wanted);
  }
}

/// Element c of row r of matrix m holds the digits m, r, c. The rows lie in reverse, since each has its own address.
template <bool transposed>
void load_kernel(float* result) {
  const size_t lane = threadIdx.x;
  uint16_t* row = shared_memory<uint16_t>() + 8 * (31 - lane);
  for (size_t column = 0; column < 8; ++column) row[column] = 100 * (lane / 8) + 10 * (lane % 8) + column;
  __syncthreads();
  uint32_t matrices[4];
  transposed ? ptx::load_matrices_transposed(matrices, row) : ptx::load_matrices(matrices, row);
  for (size_t i = 0; i < 8; ++i) result[8 * lane + i] = static_cast<float>(matrices[i / 2] >> (16 * (i % 2)) & 0xffffU);
}

std::vector<float> of_lane(const std::vector<float>& all, std::ptrdiff_t lane) {
  return {all.begin() + 8 * lane, all.begin() + 8 * (lane + 1)};
}

}  // namespace

TEST_CASE("mma multiplies fragments that are laid out as the manual says") {
  check_matmul_shapes(mma_kernel, 16, 1000);
  check_matmul_shapes(mma_k8_kernel, 8, 0);
}

TEST_CASE("ldmatrix gives four lanes a row, and with .trans a column") {
  const std::vector<float> plain = Device(256).run(load_kernel<false>, 32, 512);
  CHECK(of_lane(plain, 0) == std::vector<float>{0, 1, 100, 101, 200, 201, 300, 301});
  CHECK(of_lane(plain, 14) == std::vector<float>{34, 35, 134, 135, 234, 235, 334, 335});
  const std::vector<float> transposed = Device(256).run(load_kernel<true>, 32, 512);
  CHECK(of_lane(transposed, 0) == std::vector<float>{0, 10, 100, 110, 200, 210, 300, 310});
  CHECK(of_lane(transposed, 14) == std::vector<float>{43, 53, 143, 153, 243, 253, 343, 353});
}

TEST_CASE("a shuffle exchanges within a warp") {
  const auto result = Device(64).run([](float* out) { out[threadIdx.x] = __shfl_xor_sync(~0U, threadIdx.x, 5); }, 64);
  for (unsigned thread = 0; thread < 64; ++thread) CHECK(result[thread] == (thread ^ 5U));
}
