// The simulator's instructions against the PTX manual's tables, which are written out here in the manual's own terms.

#include <doctest/doctest.h>

#include <algorithm>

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

/// "Matrix Fragments for mma.m16n8k32" numbers the bytes of a lane's registers.
void mma_int8_kernel(float* result) {
  const int group = group_id(lane());
  const int quad = thread_in_group(lane()) * 4;
  int8_t a[16];
  int8_t b[8];
  for (int i = 0; i < 16; ++i) {
    const bool upper = i < 4 || (i >= 8 && i < 12);
    a[i] = static_cast<int8_t>(a_at({upper ? group : group + 8, quad + (i & 3) + (i >= 8 ? 16 : 0)}));
  }
  for (int i = 0; i < 8; ++i) b[i] = static_cast<int8_t>(b_at({quad + (i & 3) + (i >= 4 ? 16 : 0), group}));
  uint32_t a_words[4];
  uint32_t b_words[2];
  std::memcpy(a_words, a, sizeof a);
  std::memcpy(b_words, b, sizeof b);
  int32_t sums[4] = {-7, -7, -7, -7};
  ptx::mma_int8(sums, a_words, b_words[0], b_words[1]);
  for (int i = 0; i < 4; ++i)
    result[place_in_c(lane(), i).row * 8 + place_in_c(lane(), i).column] = static_cast<float>(sums[i]);
}

/// With sums in fp16, register i holds the elements 2 i and 2 i + 1.
template <int depth>
void mma_to_f16_kernel(float* result) {
  const auto a = [&](int i) { return pack(a_at(place_in_a(lane(), i)), a_at(place_in_a(lane(), i + 1)), true); };
  const auto b = [&](int i) { return pack(b_at(place_in_b(lane(), i)), b_at(place_in_b(lane(), i + 1)), true); };
  uint32_t sums[2] = {pack(5, 5, true), pack(5, 5, true)};
  depth == 16 ? ptx::mma_to_f16(sums, {a(0), a(2), a(4), a(6)}, b(0), b(2))
              : ptx::mma_k8_to_f16(sums, a(0), a(2), b(0));
  for (int i = 0; i < 4; ++i) {
    result[place_in_c(lane(), i).row * 8 + place_in_c(lane(), i).column] = widen(sums[i / 2] >> (16 * (i % 2)), true);
  }
}

/// Three groups, of which the second is empty, and a copy that is in none.
void copy_groups_kernel(float* out) {
  if (threadIdx.x > 0) return;
  float* shared = shared_memory<float>();
  const auto arrived = [&] { return static_cast<float>(std::count(shared, shared + 12, 7.0F)) / 4; };
  std::fill_n(out, 4, 7.0F);
  ptx::copy_async(shared, out);
  ptx::commit_copies();
  ptx::commit_copies();
  ptx::copy_async(shared + 4, out);
  ptx::commit_copies();
  ptx::copy_async(ptx::shared_pointer(ptx::shared_address(shared) + 32), out);
  ptx::wait_for_groups<3>();
  out[4] = arrived();
  ptx::wait_for_groups<2>();
  out[5] = arrived();
  ptx::wait_for_groups<0>();
  out[6] = arrived();
  ptx::wait_for_copies();
  out[7] = arrived();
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
  check_matmul_shapes(mma_k8_kernel, 8, 0);
  check_matmul_shapes(mma_to_f16_kernel<8>, 8, 5);
  if (ptx::is_turing()) return;
  check_matmul_shapes(mma_kernel, 16, 1000);
  check_matmul_shapes(mma_to_f16_kernel<16>, 16, 5);
  check_matmul_shapes(mma_int8_kernel, 32, -7);
}

TEST_CASE("cp.async.wait_group leaves the latest groups, and copies that are in no group") {
  if (ptx::is_turing()) return;
  CHECK(Device(8).run(copy_groups_kernel, 32, 48) == std::vector<float>{7, 7, 7, 7, 0, 1, 2, 3});
}

TEST_CASE("cp.async brings zeros in place of a source that it is told to ignore") {
  if (ptx::is_turing()) return;
  const auto kernel = [](float* out) {
    if (threadIdx.x > 0) return;
    const uint32_t shared = ptx::shared_address(shared_memory<float>());
    std::fill_n(out, 8, 7.0F);
    ptx::copy_async_or_zero(shared, out, true);
    ptx::copy_async_or_zero(shared + 16, nullptr, false);
    ptx::wait_for_copies();
    std::copy_n(shared_memory<float>(), 8, out);
  };
  CHECK(Device(8).run(kernel, 32, 32) == std::vector<float>{7, 7, 7, 7, 0, 0, 0, 0});
}

TEST_CASE("rcp flushes subnormal numbers, and saturation turns NaN into 0") {
  CHECK(ptx::reciprocal(-4) == -0.25F);
  CHECK(ptx::reciprocal(0x1p127F) == 0);
  CHECK(ptx::reciprocal(-0x1p-127F) == -INFINITY);
  CHECK(__saturatef(NAN) == 0);
  CHECK(__saturatef(3) == 1);
}

TEST_CASE("movmatrix gives four lanes a column") {
  const auto kernel = [](float* out) {
    const uint32_t digits = 10 * group_id(lane()) + 2 * thread_in_group(lane());
    const uint32_t pair = ptx::transpose(digits | (digits + 1) << 16U);
    reinterpret_cast<float2*>(out)[lane()] = {static_cast<float>(pair & 0xffffU), static_cast<float>(pair >> 16U)};
  };
  CHECK(of_lane(Device(64).run(kernel, 32), 3) == std::vector<float>{3, 13, 23, 33, 43, 53, 63, 73});
}

TEST_CASE("instructions on packed values") {
  CHECK(ptx::permute_bytes(0x33221100, 0xf7665544, 0xabc4061) == 0x44006611);
  CHECK(ptx::permute_bytes(0x33221100, 0xf7665544, 0x7f93) == 0xf7ff0033);
  CHECK(__dp4a(0x01ff0304U, 0x02020100U, 1000U) == 1000 + 2 + 510 + 3);
  CHECK(ptx::multiply_pairs<true>(pack(3, 47, true), pack(-0.5F, 45, true)) == pack(-1.5F, 2116, true));
  if (ptx::is_turing()) return;
  CHECK(ptx::multiply_pairs<false>(pack(3, 17, false), pack(-0.5F, 19, false)) == pack(-1.5F, 324, false));
}

TEST_CASE("a vote, a maximum and a broadcast each stay within their warp") {
  const auto kernel = [](float* out) {
    const uint32_t vote = __any_sync(~0U, threadIdx.x == 40) ? 10000 : 0;
    const uint32_t sum = vote + 100 * ptx::warp_max(threadIdx.x ^ 9U) + __shfl_sync(~0U, threadIdx.x, 35);
    ptx::store_if(lane() == 7, out + 2 * size_t{threadIdx.x / 32}, {__float_as_uint(static_cast<float>(sum)), 0});
  };
  CHECK(Device(4).run(kernel, 64) == std::vector<float>{3103, 0, 16335, 0});
}

TEST_CASE("a ballot has a bit for each lane of its warp") {
  const auto kernel = [](float* out) { out[warp()] = static_cast<float>(__ballot_sync(~0U, threadIdx.x % 33 == 2)); };
  CHECK(Device(2).run(kernel, 64) == std::vector<float>{4, 8});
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
