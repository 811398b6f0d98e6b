#pragma once

#include <Eigen/Core>

#include "pptrain/backend/tensor.hpp"

namespace pptrain::cpu {

using Row = Eigen::Map<Eigen::ArrayXf>;

inline Row row_of(const Tensor& tensor, int64_t row) { return {tensor.row<float>(row), tensor.columns}; }

template <class Body>
void for_each_row(int64_t rows, const Body& body) {
#pragma omp parallel for schedule(static)
  for (int64_t row = 0; row < rows; ++row) body(row);
}

}  // namespace pptrain::cpu
