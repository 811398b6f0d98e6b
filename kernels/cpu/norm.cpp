#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

float inverse_rms(const Row& input, float epsilon) { return 1.0F / std::sqrt(input.square().mean() + epsilon); }

void normalize_row(const Row& input, const RmsNorm& norm, Row output) {
  output = input * inverse_rms(input, norm.epsilon) * row_of(norm.weight, 0);
}

}  // namespace

void CpuBackend::add(const Tensor& residual, const Pending& branch, const Tensor& sum) {
  for_each_row(sum.rows, [&](int64_t row) { row_of(sum, row) = row_of(residual, row) + row_of(branch.sum, row); });
}

void CpuBackend::normalize(const Tensor& input, const RmsNorm& norm, const Operand& output) {
  for_each_row(input.rows, [&](int64_t row) { normalize_row(row_of(input, row), norm, row_of(output.values, row)); });
}

void CpuBackend::add_normalize(const Tensor& residual, const Pending& branch, const Tensor& sum, const RmsNorm& norm,
                               const Operand& output) {
  for_each_row(sum.rows, [&](int64_t row) {
    row_of(sum, row) = row_of(residual, row) + row_of(branch.sum, row);
    normalize_row(row_of(sum, row), norm, row_of(output.values, row));
  });
}

void CpuBackend::normalize_backward(const Tensor& input, const RmsNorm& norm, const Pending& output_gradient,
                                    const Operand& input_gradient) {
  for_each_row(input.rows, [&](int64_t row) {
    const Row values = row_of(input, row);
    const auto weighted = row_of(output_gradient.sum, row) * row_of(norm.weight, 0);
    const float inverse = inverse_rms(values, norm.epsilon);
    const float along_input = (weighted * values).mean() * inverse * inverse;
    row_of(input_gradient.values, row) += (weighted - values * along_input) * inverse;
  });
}

}  // namespace pptrain::cpu
