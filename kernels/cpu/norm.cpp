#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

struct Moments {
  Moments(const Row& input, const Norm& norm)
      : mean(norm.centered ? input.mean() : 0),
        inverse(1.0F / std::sqrt((input - mean).square().mean() + norm.epsilon)) {}

  float mean;
  float inverse;
};

bool passes_unchanged(const Norm& norm, int64_t row) { return row % norm.period >= norm.weight.rows; }

}  // namespace

void CpuBackend::normalize(const Tensor& input, const Norm& norm, const QuantizedInput& output) {
  for_each_row(input.rows, [&](int64_t row) {
    const Row values = row_of(input, row);
    if (passes_unchanged(norm, row)) return void(row_of(output.values, row) = values);
    const Moments moments(values, norm);
    row_of(output.values, row) = (values - moments.mean) * moments.inverse * row_of(norm.weight, row % norm.period);
    quantize_input_row(output, row);
  });
}

void CpuBackend::normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                                    const QuantizedInput& input_gradient, Write write) {
  for_each_row(input.rows, [&](int64_t row) {
    if (passes_unchanged(norm, row)) return;
    const Row values = row_of(input, row);
    const Moments moments(values, norm);
    const auto normalized = (values - moments.mean) * moments.inverse;
    const auto weighted = row_of(output_gradient, row) * row_of(norm.weight, row % norm.period);
    const float along_input = (weighted * normalized).mean();
    const float along_ones = norm.centered ? weighted.mean() : 0;
    const auto gradient = (weighted - along_ones - normalized * along_input) * moments.inverse;
    Row result = row_of(input_gradient.values, row);
    write == Write::add ? result += gradient : result = gradient;
    quantize_input_row(input_gradient, row);
  });
}

}  // namespace pptrain::cpu
