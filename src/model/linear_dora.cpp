// DoRA gives each row of weights, with its adapter added, a trained length. As in PEFT, the gradient treats the row's
// own norm as a constant.

#include "pptrain/model/linear.hpp"

namespace pptrain {

void Linear::refresh_gains(Backend& backend, const Adapter& adapter, const Tensor& scratch) const {
  const LoraWeights* lora = adapter.find(matmul_);
  if (!lora || !lora->has_magnitudes()) return;
  const ProfileScope scope(backend, labels::lora);
  const int64_t most_rows = scratch.count() / (2 * inputs()) / 8 * 8;
  const Tensor halves = scratch.reshaped(2 * most_rows, inputs());
  const bool is_quantized = frozen_.quantization != Quantization::none;
  for (const LoraProjection& projection : lora->projections) {
    for (int64_t first = 0; first < projection.b.value.rows; first += most_rows) {
      const int64_t count = std::min(most_rows, projection.b.value.rows - first);
      const FrozenMatrix rows = frozen_.output_range(projection.first_output + first, count);
      const Tensor change = halves.row_range(most_rows, count);
      if (is_quantized) backend.dequantize(rows, halves.top(count));
      backend.matmul(projection.b.value.row_range(first, count), transpose(projection.ranks_in(lora->a.value)),
                     lora->scale, change, Write::replace);
      backend.find_gains(is_quantized ? halves.top(count) : rows.values, change,
                         {projection.magnitudes.value.column_range(first, count),
                          projection.outputs_in(lora->inverse_norms).column_range(first, count),
                          projection.outputs_in(lora->gains).column_range(first, count)});
    }
  }
}

void Linear::reset_magnitudes(Backend& backend, const Adapter& adapter) const {
  const LoraWeights* lora = adapter.find(matmul_);
  if (!lora || !lora->has_magnitudes()) return;
  for (const LoraProjection& projection : lora->projections) {
    std::vector<float> norms = download_floats(backend, projection.outputs_in(lora->inverse_norms));
    for (float& norm : norms) norm = norm > 0 ? 1 / norm : 0;
    backend.upload(norms.data(), projection.magnitudes.value);
  }
}

Tensor Linear::through_gains(const Pass& pass, const LoraWeights& lora, const Tensor& result_gradient) const {
  if (!lora.has_magnitudes()) return result_gradient;
  const ProfileScope scope(pass.backend, labels::lora);
  const Tensor before_gains = pass[before_gains_];
  for (const LoraProjection& projection : lora.projections) {
    pass.backend.add_column_dots(projection.outputs_in(result_gradient), projection.outputs_in(before_gains),
                                 projection.outputs_in(lora.inverse_norms), projection.magnitudes.gradient);
  }
  pass.backend.amplify(result_gradient, lora.gains, before_gains);
  return before_gains;
}

}  // namespace pptrain
