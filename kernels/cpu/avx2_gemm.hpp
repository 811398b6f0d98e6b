#pragma once

#include "pptrain/backend/tensor.hpp"

namespace pptrain::cpu {

/// sums = an operand's codes x a matrix's codes^T, exactly. Only in a build with AVX2.
void avx2_int8_gemm(const Tensor& quantized, const Tensor& weights, const Tensor& sums);

}  // namespace pptrain::cpu
