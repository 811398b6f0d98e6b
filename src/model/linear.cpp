#include "pptrain/model/linear.hpp"

namespace pptrain {
namespace {

std::vector<const TensorSpec*> tensors_of(const LayerPlacement& place, const LinearSpec& spec, const char* ending) {
  std::vector<const TensorSpec*> tensors;
  tensors.reserve(spec.projections.size());
  for (const Projection& projection : spec.projections) tensors.push_back(&place.tensor(projection.name, ending));
  return tensors;
}

FrozenMatrix take_frozen(const Placement& place, const LinearSpec& spec, Quantization format) {
  const auto take = [&](DType type, int64_t rows, int64_t columns) {
    return place.arena.take(Purpose::weights, type, rows, columns);
  };
  const int64_t outputs = spec.outputs();
  if (format == Quantization::none)
    return {format, take(place.precision, outputs, spec.inputs), {}, {}, spec.output_scale};
  FrozenMatrix matrix{format,
                      take(DType::u8, outputs, spec.inputs / weights_per_element(format)),
                      take(place.model.spec.scale_type(), outputs, spec.inputs / block_size),
                      {},
                      spec.output_scale};
  if (place.int8_matmul) matrix.absmax = {take(DType::f32, 1, outputs), take(DType::f32, 1, spec.inputs)};
  return matrix;
}

Tensor dropped(const Pass& pass, const LoraProjection& projection, const Tensor& input) {
  const Tensor result = pass.view(pass.scratch.dropped, input.columns);
  pass.backend.drop(input, {projection.mask, pass.token_keys}, result);
  return result;
}

}  // namespace

void LinearScratchSizes::cover(const LinearScratchSizes& other) {
  for (const auto size :
       {&LinearScratchSizes::whole_weights, &LinearScratchSizes::thinnest_slice, &LinearScratchSizes::input_or_result,
        &LinearScratchSizes::low_rank, &LinearScratchSizes::dropped})
    this->*size = std::max(this->*size, other.*size);
}

LinearScratch::LinearScratch(const Placement& place, const LinearScratchSizes& sizes, int64_t dequantized_bytes) {
  const auto take = [&](DType type, int64_t rows, int64_t columns) {
    return place.arena.take(Purpose::scratch, type, rows, columns);
  };
  const int64_t wanted = std::min(sizes.whole_weights, dequantized_bytes / size_of(place.precision));
  matmul.dequantized = take(place.precision, 1, std::max(sizes.thinnest_slice, wanted));
  if (place.int8_matmul) {
    matmul.accumulators = take(DType::i32, 1, sizes.input_or_result);
    input = {{}, take(DType::i8, 1, sizes.input_or_result), take(DType::f32, 1, place.tokens)};
    residual_gradient = {{}, take(DType::i8, place.tokens, place.model.spec.hidden), take(DType::f32, 1, place.tokens)};
  }
  low_rank_gradient = take(place.precision, 1, sizes.low_rank);
  dropped = take(place.precision, 1, sizes.dropped);
}

Linear::Linear(LayerPlacement& place, const LinearSpec& spec, LinearRole role, int64_t rows)
    : weights_(tensors_of(place, spec, "weight")),
      biases_(spec.has_bias ? tensors_of(place, spec, "bias") : std::vector<const TensorSpec*>()),
      matmul_(weights_[0]->projection->matmul),
      role_(role),
      rows_(rows),
      room_for_(&place.model.adapter),
      frozen_(take_frozen(place, spec, weights_[0]->format)),
      bias_(place.arena.take(Purpose::weights, DType::f32, 1, spec.has_bias ? outputs() : 0)) {
  expect(std::ranges::count(weights_, frozen_.quantization, &TensorSpec::format) == std::ssize(weights_),
         "the projections of one matmul to have one format");
  const int64_t adapted =
      std::ranges::count_if(weights_, [&](const TensorSpec* weight) { return room_for_->adapts(*weight); });
  low_rank_ = place.save(Recomputation::costly, rows, adapted * room_for_->stored_rank());
  before_gains_ = place.save(Recomputation::costly, rows, room_for_->dora && adapted > 0 ? outputs() : 0);
}

LinearScratchSizes Linear::scratch_sizes() const {
  const int64_t wider = std::max(inputs(), outputs());
  const bool dequantizes = frozen_.quantization != Quantization::none || !before_gains_.empty();
  return {.whole_weights = dequantizes ? inputs() * outputs() : 0,
          .thinnest_slice = dequantizes ? block_size * wider : 0,
          .input_or_result = rows_ * wider,
          .low_rank = low_rank_.whole(0).count(),
          .dropped = room_for_->dropout > 0 && !low_rank_.empty() ? rows_ * inputs() : 0};
}

void Linear::load(const Loader& loader) const {
  for (size_t i = 0; i < weights_.size(); ++i) {
    const int64_t first = weights_[i]->projection->first_output;
    loader.load(*weights_[i], frozen_.output_range(first, weights_[i]->rows));
    if (!biases_.empty())
      loader.load_small(*biases_[i], frozen_.output_scale, 0, bias_.column_range(first, weights_[i]->rows));
  }
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    if (!frozen_.absmax_for(direction).empty()) loader.backend.measure_int8_absmax(frozen_, direction);
  }
}

QuantizedInput Linear::quantized(const Pass& pass, Direction direction, const Tensor& values) const {
  const std::span<const uint8_t> choice = pass.options.int8_choice;
  if (choice.empty() || choice[int8_entry(matmul_, direction)] == 0) return {values};
  // The residual's gradient has a buffer of its own: the block above quantizes it before this one recomputes.
  const bool is_residual = direction == Direction::backward && role_ == LinearRole::ends_block;
  const QuantizedInput& room = is_residual ? pass.scratch.residual_gradient : pass.scratch.input;
  return {values,
          is_residual ? room.codes.row_range(pass.first_row, values.rows) : pass.view(room.codes, values.columns),
          room.absmax.column_range(pass.first_row, values.rows)};
}

void Linear::quantize(const Pass& pass, Direction direction, const Tensor& values) const {
  const QuantizedInput input = quantized(pass, direction, values);
  if (!input.codes.empty()) pass.as(labels::quantize_input)->quantize_input(input);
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
  double& error = pass.calibration->errors[int8_entry(matmul_, direction)];
  for (const TensorSpec* weight : weights_) {
    const double found = direction == Direction::forward
                             ? in_int8.error_against(exact, weight->projection->first_output, weight->rows)
                             : in_int8.error_against(exact, 0, weight->columns);
    error = std::isnan(found) ? INFINITY : std::max(error, found);
  }
}

Epilogue Linear::frozen_matmul(const Pass& pass, Direction direction, const Tensor& values,
                               const Tensor& result) const {
  const QuantizedInput input = quantized(pass, direction, values);
  if (!pass.calibration) return pass.backend.frozen_matmul(input, frozen_, direction, pass.scratch.matmul, result);
  measure_int8_error(pass, direction, input, result);
  return {result};
}

void Linear::project_down(const Pass& pass, const LoraWeights& lora, const Tensor& input) const {
  const ProfileScope scope(pass.backend, labels::lora);
  const Tensor low_rank = low_rank_in(pass, lora);
  if (!drops(pass, lora)) return pass.backend.matmul(input, lora.a.value, 1, low_rank, Write::replace);
  // As in PEFT, each projection has a mask of its own.
  for (const LoraProjection& projection : lora.projections) {
    pass.backend.matmul(dropped(pass, projection, input), projection.ranks_in(lora.a.value), 1,
                        projection.ranks_in(low_rank), Write::replace);
  }
}

Epilogue Linear::adapted_matmul(const Pass& pass, const LoraWeights& lora, const Tensor& input,
                                const Tensor& result) const {
  project_down(pass, lora, input);
  Epilogue epilogue = frozen_matmul(pass, Direction::forward, input, result);
  epilogue.delta_scale = lora.scale * frozen_.output_scale;
  for (const LoraProjection& projection : lora.projections)
    epilogue.deltas.push_back(projection.delta(low_rank_in(pass, lora)));
  return epilogue;
}

void Linear::prepare_backward(const Pass& pass, const Tensor& input) const {
  const LoraWeights* lora = lora_in(pass);
  if (!lora) return;
  if (!lora->has_magnitudes()) return project_down(pass, *lora, input);
  quantize(pass, Direction::forward, input);
  pass.as(labels::lora)->apply_epilogue(adapted_matmul(pass, *lora, input, pass[before_gains_]));
}

Epilogue Linear::forward(const Pass& pass, const Tensor& input, const Tensor& result) const {
  const LoraWeights* lora = lora_in(pass);
  Epilogue epilogue{result};
  if (!lora) {
    epilogue = frozen_matmul(pass, Direction::forward, input, result);
  } else if (lora->has_magnitudes()) {
    const ProfileScope scope(pass.backend, labels::lora);
    pass.backend.apply_epilogue(adapted_matmul(pass, *lora, input, pass[before_gains_]));
    pass.backend.amplify(pass[before_gains_], lora->gains, result);
  } else {
    epilogue = adapted_matmul(pass, *lora, input, result);
  }
  epilogue.bias = bias_;
  return epilogue;
}

void Linear::add_adapter_gradients(const Pass& pass, const Tensor& input, const Tensor& result_gradient) const {
  if (const LoraWeights* lora = lora_in(pass))
    add_lora_gradients(pass, *lora, input, through_gains(pass, *lora, result_gradient));
}

void Linear::add_lora_gradients(const Pass& pass, const LoraWeights& lora, const Tensor& input,
                                const Tensor& result_gradient) const {
  const ProfileScope scope(pass.backend, labels::lora);
  const Tensor low_rank_gradient = pass.view(pass.scratch.low_rank_gradient, lora.a.value.columns);
  std::vector<LoraGradients> gradients;
  gradients.reserve(lora.projections.size());
  for (const LoraProjection& projection : lora.projections) {
    gradients.push_back(
        {projection.delta(low_rank_in(pass, lora)), projection.ranks_in(low_rank_gradient), projection.b.gradient});
  }
  pass.backend.lora_backward(result_gradient, gradients, lora.scale * frozen_.output_scale);
  if (!drops(pass, lora))
    return pass.backend.matmul(transpose(input), low_rank_gradient, 1, lora.a.gradient, Write::add);
  for (const LoraProjection& projection : lora.projections) {
    pass.backend.matmul(transpose(dropped(pass, projection, input)), projection.ranks_in(low_rank_gradient), 1,
                        projection.ranks_in(lora.a.gradient), Write::add);
  }
}

Epilogue Linear::backward(const Pass& pass, const Tensor& input, const Tensor& result_gradient,
                          const Tensor& input_gradient) const {
  const LoraWeights* lora = lora_in(pass);
  if (!lora) return frozen_matmul(pass, Direction::backward, result_gradient, input_gradient);
  const Tensor incoming = through_gains(pass, *lora, result_gradient);
  add_lora_gradients(pass, *lora, input, incoming);
  Epilogue epilogue = frozen_matmul(pass, Direction::backward, incoming, input_gradient);
  epilogue.delta_scale = 1;
  const Tensor low_rank_gradient = pass.view(pass.scratch.low_rank_gradient, lora->a.value.columns);
  if (!drops(pass, *lora)) {
    epilogue.deltas.push_back({low_rank_gradient, lora->a.value});
    return epilogue;
  }
  epilogue.token_keys = pass.token_keys;
  for (const LoraProjection& projection : lora->projections) {
    epilogue.deltas.push_back(
        {projection.ranks_in(low_rank_gradient), projection.ranks_in(lora->a.value), 0, projection.mask});
  }
  return epilogue;
}

}  // namespace pptrain
