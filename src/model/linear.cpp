#include "pptrain/model/linear.hpp"

#include "pptrain/model/int8_error.hpp"

namespace pptrain {
namespace {

FrozenMatrix take_frozen(const Placement& place, int64_t outputs, int64_t inputs) {
  const auto take = [&](DType type, int64_t rows, int64_t columns) {
    return place.arena.take(Purpose::weights, type, rows, columns);
  };
  const Quantization format = place.model.quantization;
  if (format == Quantization::none) return {format, take(place.precision, outputs, inputs), {}};
  FrozenMatrix matrix{format, take(DType::u8, outputs, inputs / weights_per_byte(format)),
                      take(place.model.spec.scale_type(), outputs, inputs / block_size)};
  if (place.int8_matmul) matrix.absmax = {take(DType::f32, 1, outputs), take(DType::f32, 1, inputs)};
  return matrix;
}

}  // namespace

LinearInput with_low_rank(const Placement& place, Purpose purpose, Product product, const Tensor& values) {
  const int64_t width = std::ssize(place.model.adapted(product)) * place.model.stored_rank();
  return {values, place.arena.take(purpose, place.precision, values.rows, width),
          place.arena.take(purpose, place.precision, values.rows,
                           place.model.adapter.dora && width > 0 ? place.model.outputs(product) : 0)};
}

Linear::Linear(const Placement& place, AdapterStore& store, Product product, int layer)
    : projections_(place.model.spec.projections()),
      product_(product),
      layer_(layer),
      scale_(place.model.adapter.scale()),
      frozen_(take_frozen(place, place.model.outputs(product), place.model.inputs(product))),
      bias_(place.arena.take(Purpose::weights, DType::f32, 1,
                             place.model.spec.has_bias(product) ? frozen_.outputs() : 0)) {
  std::erase_if(projections_, [&](const Projection& projection) { return projection.product != product; });
  const AdapterSpec& lora = place.model.adapter;
  for (Tensor* list : {&gains_, &inverse_norms_})
    *list = place.arena.take(Purpose::adapter, DType::f32, 1, lora.dora ? frozen_.outputs() : 0);
  const std::vector<Projection> adapted = lora.covers(layer) ? place.model.adapted(product) : std::vector<Projection>();
  a_ = store.take_stacked_a(adapted, layer);
  for (const Projection& projection : adapted) {
    const DropoutMask mask{RandomKey{}.with(projection.path(layer)), static_cast<float>(place.model.adapter.dropout)};
    adapters_.push_back({projection.first_output, std::ssize(adapters_) * place.model.stored_rank(),
                         store.take_b(projection, layer), mask,
                         lora.dora ? store.take_magnitudes(projection, layer) : Parameter{}});
  }
}

void Linear::load(const Loader& loader) const {
  for (const Projection& projection : projections_) {
    loader.load(projection.path(layer_) + ".weight", frozen_.output_range(projection.first_output, projection.outputs));
    if (!bias_.empty())
      loader.load(projection.path(layer_) + ".bias", bias_.column_range(projection.first_output, projection.outputs));
  }
  if (!gains_.empty())
    loader.backend.upload(std::vector(gains_.columns, 1.0F).data(), gains_);  // for projections without an adapter
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    if (!frozen_.absmax_for(direction).empty()) loader.backend.measure_int8_absmax(frozen_, direction);
  }
}

QuantizedInput Linear::quantized(const Pass& pass, Direction direction, const Tensor& values) const {
  if (pass.int8_choice.empty() || pass.int8_choice[entry_of(layer_, product_, direction)] == 0) return {values};
  // The residual's gradient is encoded by the layer above, before this one recomputes, and slice by slice.
  const bool residual = direction == Direction::backward && (product_ == Product::output || product_ == Product::down);
  const QuantizedInput& room = residual ? pass.scratch.residual_gradient : pass.scratch.quantized;
  return {values, residual ? room.codes.row_range(pass.first_row, values.rows) : pass.view(room.codes, values.columns),
          room.absmax.column_range(pass.first_row, values.rows)};
}

void Linear::measure_error(const Pass& pass, Direction direction, const QuantizedInput& input,
                           const Tensor& result) const {
  const auto sample = [&](const QuantizedInput& quantized) {
    pass.backend.apply_epilogue(
        pass.backend.frozen_matmul(quantized, frozen_, direction, pass.scratch.product, result));
    return RowSample(pass.backend,
                     result.top(std::clamp<int64_t>(pass.measured_rows - pass.first_row, 0, result.rows)));
  };
  const RowSample rough = sample(input);
  const RowSample exact = sample({input.values});
  double& error = pass.errors[entry_of(layer_, product_, direction)];
  for (const Projection& projection : projections_) {
    const double found = direction == Direction::forward
                             ? rough.error_against(exact, projection.first_output, projection.outputs)
                             : rough.error_against(exact, 0, projection.inputs);
    error = std::isnan(found) ? INFINITY : std::max(error, found);
  }
}

Epilogue Linear::frozen_matmul(const Pass& pass, Direction direction, const Tensor& values,
                               const Tensor& result) const {
  const QuantizedInput input = quantized(pass, direction, values);
  Epilogue epilogue{result};
  if (pass.errors.empty()) {
    epilogue = pass.backend.frozen_matmul(input, frozen_, direction, pass.scratch.product, result);
  } else {
    measure_error(pass, direction, input, result);
  }
  epilogue.delta_scale = direction == Direction::forward ? scale_ : 1;
  return epilogue;
}

Tensor Linear::dropped(const Pass& pass, const Adapter& adapter, const Tensor& input) {
  const Tensor result = pass.view(pass.scratch.dropped, input.columns);
  pass.backend.drop(input, {adapter.mask, pass.token_keys}, result);
  return result;
}

void Linear::reduce(const Pass& pass, const LinearInput& input) const {
  if (drops(pass)) {
    // As in PEFT, each projection has a mask of its own.
    for (const Adapter& adapter : adapters_) {
      pass.backend.matmul(dropped(pass, adapter, input.values), adapter.ranks_in(a_.value), 1,
                          adapter.ranks_in(input.low_rank), Write::replace);
    }
  } else if (!adapters_.empty()) {
    pass.backend.matmul(input.values, a_.value, 1, input.low_rank, Write::replace);
  }
}

Epilogue Linear::adapted_product(const Pass& pass, const LinearInput& input, const Tensor& result) const {
  reduce(pass, input);
  Epilogue epilogue = frozen_matmul(pass, Direction::forward, input.values, result);
  for (const Adapter& adapter : adapters_) epilogue.deltas.push_back(adapter.delta(input));
  return epilogue;
}

void Linear::prepare_backward(const Pass& pass, const LinearInput& input) const {
  if (!has_magnitudes()) return reduce(pass, input);
  pass.backend.quantize_input(quantized(pass, Direction::forward, input.values));
  pass.backend.apply_epilogue(adapted_product(pass, input, input.before_gains));
}

Epilogue Linear::forward(const Pass& pass, const LinearInput& input, const Tensor& result) const {
  Epilogue epilogue{result};
  if (!pass.kind.adapted) {
    epilogue = frozen_matmul(pass, Direction::forward, input.values, result);
  } else if (has_magnitudes()) {
    pass.backend.apply_epilogue(adapted_product(pass, input, input.before_gains));
    pass.backend.amplify(input.before_gains, gains_, result);
  } else {
    epilogue = adapted_product(pass, input, result);
  }
  epilogue.bias = bias_;
  return epilogue;
}

void Linear::add_adapter_gradients(const Pass& pass, const LinearInput& input, const Tensor& result_gradient) const {
  add_factor_gradients(pass, input, through_gains(pass, input, result_gradient));
}

void Linear::add_factor_gradients(const Pass& pass, const LinearInput& input, const Tensor& result_gradient) const {
  if (adapters_.empty()) return;
  Backend& backend = pass.backend;
  const Tensor low_rank_gradient = pass.view(pass.scratch.low_rank_gradient, a_.value.columns);
  std::vector<LoraGradients> deltas;
  deltas.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_)
    deltas.push_back({adapter.delta(input), adapter.ranks_in(low_rank_gradient), adapter.b.gradient});
  backend.lora_backward(result_gradient, deltas, scale_);
  if (drops(pass)) {
    for (const Adapter& adapter : adapters_) {
      backend.matmul(transpose(dropped(pass, adapter, input.values)), adapter.ranks_in(low_rank_gradient), 1,
                     adapter.ranks_in(a_.gradient), Write::add);
    }
  } else {
    backend.matmul(transpose(input.values), low_rank_gradient, 1, a_.gradient, Write::add);
  }
}

Epilogue Linear::backward(const Pass& pass, const LinearInput& input, const Tensor& result_gradient,
                          const Tensor& input_gradient) const {
  const Tensor incoming = through_gains(pass, input, result_gradient);
  add_factor_gradients(pass, input, incoming);
  Epilogue epilogue = frozen_matmul(pass, Direction::backward, incoming, input_gradient);
  const Tensor low_rank_gradient = pass.view(pass.scratch.low_rank_gradient, a_.value.columns);
  if (drops(pass)) {
    epilogue.token_keys = pass.token_keys;
    for (const Adapter& adapter : adapters_)
      epilogue.deltas.push_back({adapter.ranks_in(low_rank_gradient), adapter.ranks_in(a_.value), 0, adapter.mask});
  } else if (!adapters_.empty()) {
    epilogue.deltas.push_back({low_rank_gradient, a_.value});
  }
  return epilogue;
}

}  // namespace pptrain
