#pragma once

// The twin of kernels/cuda/device/ptx.cuh.

#include <cstdint>

namespace pptrain::cuda::ptx {

bool is_turing();
void exchange(float (&values)[8], int distance);
void copy_async(void* shared, const void* global);
void wait_for_copies();
void load_matrices(uint32_t (&matrices)[4], const void* row);
void load_matrices_transposed(uint32_t (&matrices)[4], const void* row);
template <bool is_f16>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b);
float exp2(float x);

}  // namespace pptrain::cuda::ptx
