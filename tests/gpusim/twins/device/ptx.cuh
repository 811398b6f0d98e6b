#pragma once

// The twin of kernels/cuda/device/ptx.cuh.

#include <vector_types.h>

#include <cstdint>

namespace pptrain::cuda::ptx {

uint32_t shared_address(const void* pointer);
void* shared_pointer(uint32_t address);
bool is_turing();
void copy_async(void* shared, const void* global);
void copy_word_async(void* shared, const void* global);
void copy_async_or_zero(uint32_t shared, const void* global, bool exists);
void copy_async_if(bool condition, void* shared, const void* global);
void wait_for_copies();
void commit_copies();
void wait_for_groups(int pending);
template <int pending>
void wait_for_groups() {
  wait_for_groups(pending);
}
void meet_other_warps();
inline uint4 load_streaming(const void* global) { return *static_cast<const uint4*>(global); }
void store_if(bool condition, void* global, uint2 value);
uint32_t transpose(uint32_t matrix);
void load_matrices(uint32_t (&matrices)[4], const void* row);
void load_matrices_transposed(uint32_t (&matrices)[4], const void* row);
template <bool is_f16>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_int8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b);
void mma_to_f16(uint32_t (&sums)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_k8_to_f16(uint32_t (&sums)[2], uint32_t a0, uint32_t a1, uint32_t b);
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
template <bool is_f16>
uint32_t multiply_pairs(uint32_t a, uint32_t b);
uint32_t warp_max(uint32_t value);
inline uint32_t opaque(uint32_t word) { return word; }
inline void* row_address(const void* global, uint32_t row, uint32_t pitch) {
  return const_cast<char*>(static_cast<const char*>(global)) + uint64_t{row} * pitch;
}
float max_magnitude(float a, float b);
float reciprocal(float x);
float exp2(float x);

}  // namespace pptrain::cuda::ptx
