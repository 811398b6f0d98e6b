#pragma once

#include "pptrain/core/tensor.hpp"

namespace pptrain::cpu {

/// sums = an operand's codes x a matrix's codes^T, exactly. Only in a build with AVX2.
void multiply_with_narrow_sums(const Tensor& operand, const Tensor& weights, const Tensor& sums);

}  // namespace pptrain::cpu
