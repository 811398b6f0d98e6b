// DoRA gives each row of weights, with its adapter added, a trained length. As in PEFT, the gradient treats the row's
// own norm as a constant.

#include "pptrain/model/linear.hpp"

namespace pptrain {

void Linear::refresh_gains(Backend& backend, const Tensor& scratch) const {
  if (!has_magnitudes()) return;
  const int64_t inputs = frozen_.inputs();
  const int64_t most_rows = scratch.count() / (2 * inputs) / 8 * 8;
  const Tensor halves = scratch.reshaped(2 * most_rows, inputs);
  for (const Adapter& adapter : adapters_) {
    for (int64_t first = 0; first < adapter.b.value.rows; first += most_rows) {
      const int64_t count = std::min(most_rows, adapter.b.value.rows - first);
      const FrozenMatrix rows = frozen_.output_range(adapter.first_output + first, count);
      const bool quantized = frozen_.quantization != Quantization::none;
      const Tensor change = halves.row_range(most_rows, count);
      if (quantized) backend.dequantize(rows, halves.top(count));
      backend.matmul(adapter.b.value.row_range(first, count), transpose(adapter.ranks_in(a_.value)), scale_, change,
                     Write::replace);
      backend.find_gains(quantized ? halves.top(count) : rows.values, change,
                         {adapter.magnitudes.value.column_range(first, count),
                          adapter.outputs_in(inverse_norms_).column_range(first, count),
                          adapter.outputs_in(gains_).column_range(first, count)});
    }
  }
}

void Linear::reset_magnitudes(Backend& backend) const {
  if (!has_magnitudes()) return;
  for (const Adapter& adapter : adapters_) {
    std::vector<float> norms = download_floats(backend, adapter.outputs_in(inverse_norms_));
    for (float& norm : norms) norm = norm > 0 ? 1 / norm : 0;
    backend.upload(norms.data(), adapter.magnitudes.value);
  }
}

Tensor Linear::through_gains(const Pass& pass, const LinearInput& input, const Tensor& result_gradient) const {
  if (!has_magnitudes()) return result_gradient;
  for (const Adapter& adapter : adapters_) {
    pass.backend.add_column_dots(adapter.outputs_in(result_gradient), adapter.outputs_in(input.before_gains),
                                 adapter.outputs_in(inverse_norms_), adapter.magnitudes.gradient);
  }
  pass.backend.amplify(result_gradient, gains_, input.before_gains);
  pass.backend.quantize_input(quantized(pass, Direction::backward, input.before_gains));
  return input.before_gains;
}

}  // namespace pptrain
