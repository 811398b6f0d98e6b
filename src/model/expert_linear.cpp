#include "expert_linear.hpp"

namespace pptrain {

ExpertLinear::ExpertLinear(LayerPlacement& place, const LinearSpec& spec, int64_t tokens, int64_t chosen)
    : weight_(&place.tensor(spec.projections[0].name)),
      bias_tensor_(spec.has_bias ? &place.tensor(spec.projections[0].name, "bias") : nullptr),
      matmul_(weight_->projection->matmul),
      tokens_(tokens),
      chosen_(chosen),
      weights_{take_frozen(place, spec, weight_->format), spec.experts},
      bias_(place.arena.take(Purpose::weights, DType::f32, spec.has_bias ? spec.experts : 0, outputs())) {
  const AdapterSpec& adapter = place.model.adapter;
  const auto is_plain = [&](const AdapterSpec& own) {
    return !own.adapts(*weight_) || (!own.dora && own.dropout == 0);
  };
  expect(spec.output_scale == 1 && std::ranges::all_of(place.model.adapters(), is_plain),
         "experts without a scale, DoRA or dropout");
  low_rank_ = place.save(tokens * chosen, adapter.adapts(*weight_) ? adapter.stored_rank() : 0);
}

LinearScratchSizes ExpertLinear::scratch_sizes() const {
  if (weights_.stack.quantization == Quantization::none) return {};
  return {.whole_weights = weights_.experts * outputs() * inputs(), .thinnest_slice = outputs() * inputs()};
}

void ExpertLinear::load(const Loader& loader) const {
  loader.load(*weight_, weights_.stack);
  if (bias_tensor_) loader.load_small(*bias_tensor_, 1, 0, bias_);
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    if (!weights_.stack.absmax_for(direction).empty())
      loader.backend.experts()->measure_int8_absmax(weights_, direction);
  }
}

ExpertInput ExpertLinear::wanted(const ExpertPass& slice, Direction direction, const Tensor& values) const {
  if (!runs_in_int8(slice.pass.options.int8_choice, matmul_, direction)) return {RowPer::choice, values};
  return {RowPer::choice, values, slice.scratch.codes.reshaped(values.rows, values.columns),
          slice.scratch.absmax.column_range(0, values.rows)};
}

ExpertInput ExpertLinear::quantized(const ExpertPass& slice, Direction direction, const Tensor& values) const {
  ExpertInput input = wanted(slice, direction, values);
  input.row_per = RowPer::token;
  if (input.codes.empty()) return input;
  const ProfileScope scope(slice.pass.backend, labels::quantize_input);
  slice.operations->quantize(input);
  return input;
}

void ExpertLinear::measure_int8_error(const ExpertPass& slice, Direction direction, const ExpertInput& input,
                                      const Tensor& result) const {
  const Pass& pass = slice.pass;
  // The rows are taken in the tokens' order, so that padding does not change which.
  std::vector<int32_t> rows(slice.routing.rows());
  pass.backend.download(slice.routing.choice_rows, rows.data());
  rows.resize(chosen_ * std::clamp<int64_t>(pass.calibration->rows - pass.first_row, 0, pass.rows()));
  const auto sample = [&](const ExpertInput& from) {
    slice.operations->matmul(slice.routing, from, weights_, direction, {}, pass.scratch.matmul.dequantized, result);
    return RowSample(pass.backend, result, rows);
  };
  const RowSample in_int8 = sample(input);
  pass.calibration->note(matmul_, direction,
                         in_int8.error_against(sample({input.row_per, input.values}), 0, result.columns));
}

void ExpertLinear::matmul(const ExpertPass& slice, Direction direction, const ExpertInput& input,
                          const ExpertDelta& delta, const Tensor& result) const {
  const Pass& pass = slice.pass;
  if (pass.calibration) measure_int8_error(slice, direction, input, result);
  slice.operations->matmul(slice.routing, pass.calibration ? ExpertInput{input.row_per, input.values} : input, weights_,
                           direction, delta, pass.scratch.matmul.dequantized, result);
}

void ExpertLinear::prepare_backward(const ExpertPass& slice, const ExpertInput& input) const {
  const LoraWeights* lora = lora_in(slice.pass);
  if (!lora) return;
  const ProfileScope scope(slice.pass.backend, labels::expert_lora);
  slice.operations->project(slice.routing, input, lora->a.value, lora->scale, low_rank_in(slice, *lora));
}

void ExpertLinear::forward(const ExpertPass& slice, const ExpertInput& input, const Tensor& result) const {
  prepare_backward(slice, input);
  const LoraWeights* lora = lora_in(slice.pass);
  matmul(slice, Direction::forward, input,
         lora ? ExpertDelta{low_rank_in(slice, *lora), lora->projections[0].b.value} : ExpertDelta{}, result);
}

void ExpertLinear::backward(const ExpertPass& slice, const ExpertInput& input, const ExpertInput& result_gradient,
                            const Tensor& input_gradient) const {
  ExpertDelta delta;
  if (const LoraWeights* lora = lora_in(slice.pass)) {
    const ProfileScope scope(slice.pass.backend, labels::expert_lora);
    const Parameter& b = lora->projections[0].b;
    delta = {slice.view(slice.scratch.low_rank_gradient, b.value.columns), lora->a.value};
    slice.operations->project(slice.routing, result_gradient, b.value, lora->scale, delta.low);
    slice.operations->add_factor_gradient(slice.routing, result_gradient, low_rank_in(slice, *lora), b.gradient);
    slice.operations->add_factor_gradient(slice.routing, input, delta.low, lora->a.gradient);
  }
  matmul(slice, Direction::backward, result_gradient, delta, input_gradient);
}

Costs ExpertLinear::lora_cost(const CostBasis& basis, Direction direction) const {
  if (!is_adapted()) return {};
  const bool forward = direction == Direction::forward;
  const double slices = std::ceil(basis.tokens / static_cast<double>(tokens_));
  const auto parameters = static_cast<double>(low_rank_.whole(0).columns * (inputs() + outputs()));
  // Backward, the fp32 gradients of all experts are read and written too.
  const double parameter_bytes =
      static_cast<double>(weights_.experts) * parameters * (basis.element_bytes + (forward ? 0 : 2 * sizeof(float)));
  return {{labels::expert_lora,
           basis.bytes(static_cast<double>(chosen_ * (inputs() + (forward ? 0 : 2 * outputs())))) +
               slices * parameter_bytes,
           (forward ? 2 : 4) * basis.tokens * static_cast<double>(chosen_) * parameters, Arithmetic::matmul,
           slices * (forward ? 1 : 3)}};
}

Costs ExpertLinear::cost(const CostBasis& basis, Direction direction) const {
  const FrozenMatrix& stack = weights_.stack;
  const double rows = basis.tokens * static_cast<double>(chosen_);
  const double slices = std::ceil(basis.tokens / static_cast<double>(tokens_));
  const double operand_bytes = basis.int8_matmul ? 1 : basis.element_bytes;
  const auto stored = static_cast<double>(stack.values.bytes() + stack.scales.bytes());
  // A GPU's exact GEMM decodes 4 bits as it goes. Otherwise quantized weights are first written out.
  const bool decodes =
      weights_per_element(stack.quantization) == 2 && !basis.int8_matmul && basis.element_bytes < sizeof(float);
  const bool writes_out = stack.quantization != Quantization::none && !decodes;
  const double weight_bytes =
      writes_out ? static_cast<double>(stack.outputs() * stack.inputs()) * operand_bytes : stored;
  const double launches = slices * (writes_out ? std::ceil(weight_bytes / basis.dequantized_bytes) : 1);
  const double row_bytes = static_cast<double>(weights_.depth(direction)) * operand_bytes +
                           static_cast<double>(weights_.width(direction)) * basis.element_bytes;
  Costs costs{{basis.int8_matmul ? labels::expert_int8_matmul : labels::expert_matmul,
               slices * weight_bytes + rows * row_bytes, 2 * rows * static_cast<double>(inputs() * outputs()),
               basis.int8_matmul ? Arithmetic::int8_matmul : Arithmetic::matmul, launches, true}};
  if (writes_out)
    costs.push_back({.label = labels::dequantize, .bytes = slices * (stored + weight_bytes), .launches = launches});
  return costs + lora_cost(basis, direction);
}

}  // namespace pptrain
