#pragma once

#include "pptrain/backend/tensor.hpp"

namespace pptrain::cpu {

/// result = input x weights^T, exactly, in i32. The input's codes have input_offset added. Only in a build with AVX2.
void avx2_int8_gemm(const Tensor& input, const Tensor& weights, const Tensor& result);

}  // namespace pptrain::cpu
