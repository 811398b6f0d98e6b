#pragma once

#include "cuda_backend.hpp"

namespace pptrain::cuda {

// Backend's operations of these names, for `matrices` of one shape that lie one below the other in `stack`. Backward,
// the absmax and the codes have all columns of the first matrix, then all of the second, and so on.

void measure_stack_absmax(CudaBackend& backend, const FrozenMatrix& stack, int64_t matrices, Direction direction);
void requantize_stack(CudaBackend& backend, const FrozenMatrix& stack, int64_t matrices, Direction direction,
                      const Tensor& codes);

}  // namespace pptrain::cuda
