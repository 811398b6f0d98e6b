#include <utility>

#include "pptrain/backend/decoding.hpp"
#include "pptrain/model/linear.hpp"

namespace pptrain {

MatmulInput Linear::wanted(const Pass& pass, Direction direction, const Tensor& values) const {
  if (!runs_in_int8(pass, direction)) return {values};
  const LinearScratch& scratch = pass.scratch;
  const bool forward = direction == Direction::forward;
  const Tensor& absmax = role_ != (forward ? LinearRole::starts_block : LinearRole::ends_block) ? scratch.absmax
                         : forward ? scratch.residual_absmax
                                   : scratch.residual_gradient_absmax;
  return {values, absmax.column_range(pass.first_row, values.rows)};
}

MatmulInput Linear::measured(const Pass& pass, Direction direction, const Tensor& values) const {
  const MatmulInput input = wanted(pass, direction, values);
  pass.measure(input);
  return input;
}

void Linear::measure_int8_error(const Pass& pass, Direction direction, const QuantizedInput& input,
                                const Tensor& result) const {
  const auto sample = [&](const QuantizedInput& from) {
    pass.backend.apply_epilogue(pass.backend.frozen_matmul(from, frozen_, direction, pass.scratch.matmul, result));
    return RowSample(pass.backend,
                     result.top(std::clamp<int64_t>(pass.calibration->rows - pass.first_row, 0, result.rows)));
  };
  const RowSample in_int8 = sample(input);
  const RowSample exact = sample({input.values});
  for (const TensorSpec* weight : weights_) {
    pass.calibration->note(matmul_, direction,
                           direction == Direction::forward
                               ? in_int8.error_against(exact, weight->projection->first_output, weight->rows)
                               : in_int8.error_against(exact, 0, weight->columns));
  }
}

Epilogue Linear::frozen_matmul(const Pass& pass, Direction direction, const MatmulInput& input,
                               const Tensor& result) const {
  if (pass.decoded) {
    const Tensor tokens = input.values.top(std::min(pass.rows(), pass.decoded->count()));
    if (const auto decoding = pass.backend.decoding(); decoding->reads_directly(frozen_, tokens.rows)) {
      const ProfileScope scope(pass.backend, labels::frozen_matmul);
      decoding->matmul(tokens, frozen_, result);
      return {result};
    }
  }
  const QuantizedInput quantized{input.values, codes_for(pass, input), input.absmax};
  if (!pass.calibration) return pass.backend.frozen_matmul(quantized, frozen_, direction, pass.scratch.matmul, result);
  measure_int8_error(pass, direction, quantized, result);
  return {result};
}

std::vector<LoraDelta> Linear::parts_of_a(const Pass& pass, const LoraWeights& lora, const Tensor& low) {
  if (!drops(pass, lora)) return {{low, lora.a.value, 0, {}, lora.a.gradient}};
  std::vector<LoraDelta> parts;
  parts.reserve(lora.projections.size());
  for (const LoraProjection& projection : lora.projections) {
    parts.push_back({projection.ranks_in(low), projection.ranks_in(lora.a.value), 0, projection.mask,
                     projection.ranks_in(lora.a.gradient)});
  }
  return parts;
}

void Linear::prepare(const Pass& pass, Direction direction, const MatmulInput& input, const Tensor& inverse_rms) const {
  InputPreparation preparation{.codes = codes_for(pass, input), .saved_inverse_rms = inverse_rms};
  const LoraWeights* lora = lora_in(pass);
  if (!lora && preparation.codes.empty()) return;
  if (lora) {
    // Dropout's masks only clear values, so its factor joins LoRA's.
    const float kept_share = drops(pass, *lora) ? 1 - lora->projections[0].mask.probability : 1;
    preparation.scale = lora->scale * frozen_.output_scale / kept_share;
    const Tensor low_rank = low_rank_in(pass, *lora);
    if (direction == Direction::forward) {
      preparation.dropout = dropout_context(pass, *lora);
      for (const LoraDelta& part : parts_of_a(pass, *lora, low_rank))
        preparation.thin_matmuls.push_back({part.factor, part.low, 0, part.mask});
    } else {
      for (const LoraProjection& projection : lora->projections) {
        preparation.thin_matmuls.push_back({projection.b.value,
                                            projection.ranks_in(low_rank_gradient_in(pass, *lora)),
                                            projection.first_output,
                                            {},
                                            projection.b.gradient,
                                            projection.ranks_in(low_rank)});
      }
    }
  }
  pass.as(preparation.codes.empty() ? labels::lora : labels::quantize_input)->prepare_input(input, preparation);
}

Epilogue Linear::adapted_matmul(const Pass& pass, const MatmulInput& input, const Tensor& result,
                                const Tensor& inverse_rms) const {
  prepare(pass, Direction::forward, input, inverse_rms);
  Epilogue epilogue = frozen_matmul(pass, Direction::forward, input, result);
  if (const LoraWeights* lora = lora_in(pass)) {
    for (const LoraProjection& projection : lora->projections)
      epilogue.deltas.push_back(projection.delta(low_rank_in(pass, *lora)));
  }
  return epilogue;
}

void Linear::prepare_backward(const Pass& pass, const Tensor& input) const {
  const LoraWeights* lora = lora_in(pass);
  if (!lora || !lora->has_magnitudes()) return prepare(pass, Direction::forward, {input});
  pass.as(labels::lora)
      ->apply_epilogue(adapted_matmul(pass, measured(pass, Direction::forward, input), pass[before_gains_], {}));
}

Epilogue Linear::forward(const Pass& pass, const MatmulInput& input, const Tensor& result,
                         const Tensor& inverse_rms) const {
  const LoraWeights* lora = lora_in(pass);
  const bool has_gains = lora && lora->has_magnitudes();
  Epilogue epilogue = adapted_matmul(pass, input, has_gains ? pass[before_gains_] : result, inverse_rms);
  if (has_gains) {
    const ProfileScope scope(pass.backend, labels::lora);
    pass.backend.apply_epilogue(std::exchange(epilogue, {result}));
    pass.backend.amplify(pass[before_gains_], lora->gains, result);
  }
  epilogue.bias = bias_;
  return epilogue;
}

void Linear::add_backward_deltas(const Pass& pass, const LoraWeights& lora, Epilogue& epilogue) const {
  epilogue.deltas = parts_of_a(pass, lora, low_rank_gradient_in(pass, lora));
  epilogue.dropout = dropout_context(pass, lora);
}

void Linear::add_adapter_gradients(const Pass& pass, const Tensor& input, const Tensor& result_gradient) const {
  const LoraWeights* lora = lora_in(pass);
  if (!lora) return;
  prepare(pass, Direction::backward, {through_gains(pass, *lora, result_gradient)});
  Epilogue epilogue{};
  add_backward_deltas(pass, *lora, epilogue);
  pass.backend.add_factor_gradients(input, epilogue);
}

Epilogue Linear::backward(const Pass& pass, const Tensor& input, const Tensor& result_gradient,
                          const Tensor& input_gradient) const {
  const LoraWeights* lora = lora_in(pass);
  const MatmulInput incoming = lora && lora->has_magnitudes()
                                   ? measured(pass, Direction::backward, through_gains(pass, *lora, result_gradient))
                                   : wanted(pass, Direction::backward, result_gradient);
  prepare(pass, Direction::backward, incoming);
  if (!lora) return frozen_matmul(pass, Direction::backward, incoming, input_gradient);

  // An exact matmul writes its result at once, and that may replace the input.
  const bool keeps_input = input.empty() || (!incoming.absmax.empty() && !pass.calibration);
  if (!keeps_input) {
    Epilogue early{};
    add_backward_deltas(pass, *lora, early);
    pass.backend.add_factor_gradients(input, early);
  }
  Epilogue epilogue = frozen_matmul(pass, Direction::backward, incoming, input_gradient);
  add_backward_deltas(pass, *lora, epilogue);
  epilogue.forward_input = input;
  for (LoraDelta& delta : epilogue.deltas) delta.factor_gradient = keeps_input ? delta.factor_gradient : Tensor{};
  return epilogue;
}

}  // namespace pptrain
