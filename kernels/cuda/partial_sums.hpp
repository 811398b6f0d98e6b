#pragma once

// Blocks leave their parts of a sum in the workspace, and one more kernel adds those in a fixed order.

#include <cuda_runtime_api.h>

#include "pptrain/backend/frozen_matmul.hpp"

namespace pptrain::cuda {

struct PartialSums {
  /// Each row of `parts` is a matrix with a group of ranks for each of the result's rows.
  struct Matrix {
    Tensor parts;
    Tensor result;  ///< in f32 it is added to; otherwise it is replaced, times `scale` and the row's factor
  };
  std::vector<Matrix> matrices{};
  float scale = 1;
  Tensor row_factors{};  ///< [1, rows]; they multiply `absmax` too
  Tensor row_factors_copy{};

  /// [rows, strips]. Without parts, `absmax` keeps its own values.
  Tensor absmax_parts{};
  Tensor absmax{};
  Tensor sum_parts{};
  Tensor sums{};
  Norm norm{};  ///< if set, the parts are of squares, and `sums` gets 1 / rms
};

void add_partial_sums(const PartialSums& sums, cudaStream_t stream);

}  // namespace pptrain::cuda
