#pragma once

// The twin of kernels/cuda/device/ptx.cuh.

#include <cstdint>

namespace pptrain::cuda::ptx {

void copy_async(void* shared, const void* global);
void wait_for_copies();
void load_matrices(uint32_t (&matrices)[4], const void* row);
void load_matrices_transposed(uint32_t (&matrices)[4], const void* row);
void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
float exp2(float x);

}  // namespace pptrain::cuda::ptx
