#pragma once

// Which frozen matmuls run in int8, and the measurement that decides it.

#include "pptrain/architecture/tensor_table.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// For each of the tensor table's matmuls and then the head, forward and then backward: 1 if it runs in int8. What
/// lies past its end is exact.
using Int8Choice = std::vector<uint8_t>;
inline size_t int8_entry(size_t matmul, Direction direction) { return 2 * matmul + static_cast<size_t>(direction); }
inline size_t head_matmul(const TensorTable& tensors) { return tensors.matmuls().size(); }
inline Int8Choice all_in_int8(const TensorTable& tensors) { return Int8Choice(2 * (head_matmul(tensors) + 1), 1); }
inline bool runs_in_int8(std::span<const uint8_t> choice, size_t matmul, Direction direction) {
  return int8_entry(matmul, direction) < choice.size() && choice[int8_entry(matmul, direction)] != 0;
}
inline bool has_int8_head(const TensorTable& tensors, const Int8Choice& choice) {
  return runs_in_int8(choice, head_matmul(tensors), Direction::forward) ||
         runs_in_int8(choice, head_matmul(tensors), Direction::backward);
}

/// Rows from all over a result, on the host.
class RowSample {
 public:
  RowSample(Backend& backend, const Tensor& result);
  /// Only from the rows that are `listed`.
  RowSample(Backend& backend, const Tensor& result, std::span<const int32_t> listed);

  /// The root mean square over the rows of their relative errors, so that no token with huge values hides the others.
  double error_against(const RowSample& exact, int64_t first_column, int64_t count) const;
  /// Subtracts from each row the mean of its first `count` values.
  void center(int64_t count);

 private:
  int64_t columns_;
  std::vector<float> values_;
};

}  // namespace pptrain
