#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {

void CpuBackend::find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) {
  for_each_row(weights.rows, [&](int64_t row) {
    const float norm = (row_of(weights, row) + row_of(change, row)).matrix().norm();
    const float inverse = gains.inverse_norms.row<float>()[row] = norm > 0 ? 1 / norm : 0;
    gains.factors.row<float>()[row] = gains.magnitudes.row<float>()[row] * inverse;
  });
}

void CpuBackend::amplify(const Tensor& input, const Tensor& factors, const Tensor& output) {
  for_each_row(input.rows, [&](int64_t row) { row_of(output, row) = row_of(input, row) * row_of(factors, 0); });
}

void CpuBackend::add_column_dots(const Tensor& left, const Tensor& right, const Tensor& factors, const Tensor& sums) {
  constexpr int64_t width = 256;
  for_each_row(divide_up(left.columns, width), [&](int64_t strip) {
    const auto part = [&](const Tensor& tensor, int64_t row) {
      return Row(tensor.row<float>(row) + strip * width, std::min(width, left.columns - strip * width));
    };
    for (int64_t row = 0; row < left.rows; ++row)
      part(sums, 0) += part(left, row) * part(right, row) * part(factors, 0);
  });
}

}  // namespace pptrain::cpu
