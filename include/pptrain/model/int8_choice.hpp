#pragma once

// Which frozen matmuls run in int8, and the measurement that decides it.

#include "pptrain/architecture/tensor_table.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// For each of the tensor table's matmuls, forward and then backward: 1 if it runs in int8.
using Int8Choice = std::vector<uint8_t>;
inline size_t int8_entry(size_t matmul, Direction direction) { return 2 * matmul + static_cast<size_t>(direction); }
inline Int8Choice all_in_int8(const TensorTable& tensors) { return Int8Choice(2 * tensors.matmuls().size(), 1); }

/// Rows from all over a result, on the host.
class RowSample {
 public:
  RowSample(Backend& backend, const Tensor& result);

  /// The root mean square over the rows of their relative errors, so that no token with huge values hides the others.
  double error_against(const RowSample& exact, int64_t first_column, int64_t count) const;

 private:
  int64_t columns_;
  std::vector<float> values_;
};

}  // namespace pptrain
