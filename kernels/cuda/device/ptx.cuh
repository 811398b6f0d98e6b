#pragma once

// All inline PTX. The PTX manual has the fragment layouts, under "Matrix Fragments for mma.m16n8k16".

#include <cstdint>

namespace pptrain::cuda::ptx {

/// A place in shared memory as a number, which is cheaper to compute with than a pointer.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}
__device__ __forceinline__ void* shared_pointer(uint32_t address) { return __cvta_shared_to_generic(address); }

/// sm_75 lacks cp.async, bf16 and products of depth 16.
__device__ __forceinline__ bool is_turing() {
#if __CUDA_ARCH__ < 800
#define PPTRAIN_SINCE_AMPERE(...) __trap()
  return true;
#else
#define PPTRAIN_SINCE_AMPERE(...) asm volatile(__VA_ARGS__)
  return false;
#endif
}

/// Starts a copy of 16 bytes from global to shared memory.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  PPTRAIN_SINCE_AMPERE("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                       "l"(__cvta_generic_to_global(global))
                       : "memory");
}

/// The same for 4 bytes.
__device__ __forceinline__ void copy_word_async(void* shared, const void* global) {
  PPTRAIN_SINCE_AMPERE("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
                       "l"(__cvta_generic_to_global(global))
                       : "memory");
}

/// Starts a copy of 16 bytes, or of 16 zeros if the source does not `exist`.
__device__ __forceinline__ void copy_async_or_zero(uint32_t shared, const void* global, bool exists) {
  PPTRAIN_SINCE_AMPERE(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(shared),
      "l"(__cvta_generic_to_global(global)), "r"(int{exists})
      : "memory");
}

/// A predicated copy of 16 bytes, so that a loop stays one basic block. L2 fetches the 128 bytes around them.
__device__ __forceinline__ void copy_async_if(bool condition, void* shared, const void* global) {
  PPTRAIN_SINCE_AMPERE(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16; }" ::"r"(
          int{condition}),
      "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global))
      : "memory");
}

/// Waits for the calling thread's copies only.
__device__ __forceinline__ void wait_for_copies() { PPTRAIN_SINCE_AMPERE("cp.async.wait_all;" ::: "memory"); }

/// Makes a group of the thread's copies since the last group. An empty group counts too.
__device__ __forceinline__ void commit_copies() { PPTRAIN_SINCE_AMPERE("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of the thread's groups but the latest `pending`.
template <int pending>
__device__ __forceinline__ void wait_for_groups() {
  PPTRAIN_SINCE_AMPERE("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// A barrier for the whole block. Unlike __syncthreads, its warps may reach it at different places in the code.
__device__ __forceinline__ void meet_other_warps() { asm volatile("barrier.sync 0;" ::: "memory"); }

/// Loads 16 bytes that are read only once, past L1. No kernel that is running may write them.
__device__ __forceinline__ uint4 load_streaming(const void* global) {
  uint4 bits;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(__cvta_generic_to_global(global)));
  return bits;
}

/// A predicated store to global memory, where a plain `if` would become a branch.
__device__ __forceinline__ void store_if(bool condition, void* global, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{condition}),
               "l"(__cvta_generic_to_global(global)), "r"(value.x), "r"(value.y)
               : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit values. Lane i points to row i % 8 of matrix i / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

/// Transposes an 8 x 8 matrix of 16-bit values that is spread over the warp as ldmatrix leaves it.
__device__ __forceinline__ uint32_t transpose(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// clang-format off
#define PPTRAIN_MMA(type) PPTRAIN_SINCE_AMPERE(                                        \
    "mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                     \
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
    : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
// clang-format on

/// sums (16 x 8, f32) += a (16 x 16) x b (16 x 8), in fp16 or bf16
template <bool is_f16>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (is_f16) {
    PPTRAIN_MMA("f16");
  } else {
    PPTRAIN_MMA("bf16");
  }
}

/// sums (16 x 8, i32) += a (16 x 32, int8) x b (32 x 8, int8)
__device__ __forceinline__ void mma_int8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  PPTRAIN_SINCE_AMPERE(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// sums (16 x 8, f32) += a (16 x 8, fp16) x b (8 x 8, fp16)
__device__ __forceinline__ void mma_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a0), "r"(a1), "r"(b));
}

/// sums (16 x 8, pairs of fp16) += a (16 x 16, fp16) x b (16 x 8, fp16)
__device__ __forceinline__ void mma_to_f16(uint32_t (&sums)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  PPTRAIN_SINCE_AMPERE(
      "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// sums (16 x 8, pairs of fp16) += a (16 x 8, fp16) x b (8 x 8, fp16)
__device__ __forceinline__ void mma_k8_to_f16(uint32_t (&sums)[2], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
               : "+r"(sums[0]), "+r"(sums[1])
               : "r"(a0), "r"(a1), "r"(b));
}

/// Nibble i of `selector` picks byte i of the result from the eight of (low, high). With its top bit set, the byte is
/// filled with the picked byte's sign.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// Multiplies two pairs of fp16 or bf16.
template <bool is_f16>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (is_f16) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    // mul.bf16x2 needs sm_90. Adding -0 changes nothing.
    PPTRAIN_SINCE_AMPERE("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  }
  return a;
}

/// The largest of the warp's values, for every lane.
__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ < 800
  for (int distance = 16; distance > 0; distance /= 2) value = max(value, __shfl_xor_sync(~0U, value, distance));
  return value;
#else
  return __reduce_max_sync(~0U, value);
#endif
}

/// Hides where a word came from. The compiler would otherwise take a packed pair apart, and put it together at each
/// use.
__device__ __forceinline__ uint32_t opaque(uint32_t word) {
  asm("" : "+r"(word));
  return word;
}

/// `global` + row * pitch bytes, in one instruction.
__device__ __forceinline__ void* row_address(const void* global, uint32_t row, uint32_t pitch) {
  uint64_t address = __cvta_generic_to_global(global);
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(row), "r"(pitch));
  return __cvta_global_to_generic(address);
}

/// The larger of two magnitudes, or NaN if either is one.
__device__ __forceinline__ float max_magnitude(float a, float b) {
#if __CUDA_ARCH__ < 800
  return __uint_as_float(max(__float_as_uint(a) & 0x7fffffffU, __float_as_uint(b) & 0x7fffffffU));
#else
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
#endif
}

/// 1 / x in one instruction, to 1 ulp.
__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// 2^x in one instruction, to 2 ulp.
__device__ __forceinline__ float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace pptrain::cuda::ptx
