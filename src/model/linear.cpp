#include "pptrain/model/linear.hpp"

namespace pptrain {
namespace {

FrozenMatrix take_frozen(const Placement& place, int64_t outputs, int64_t inputs) {
  Arena& arena = place.arena;
  if (place.model.quantization == Quantization::none) {
    return {Quantization::none, arena.take(Purpose::weights, place.precision, outputs, inputs), {}};
  }
  // A block's scale is one of its weights, so the checkpoint's type holds it exactly.
  const Quantization format = place.model.quantization;
  return {format, arena.take(Purpose::weights, DType::u8, outputs, inputs / weights_per_byte(format)),
          arena.take(Purpose::weights, place.model.spec.stored_type, outputs, inputs / block_size)};
}

}  // namespace

LinearInput with_low_rank(const Placement& place, Purpose purpose, Product product, const Operand& operand) {
  const int64_t width = std::ssize(place.model.adapted(product)) * place.model.stored_rank();
  return {operand, place.arena.take(purpose, place.precision, operand.values.rows, width)};
}

Linear::Linear(const Placement& place, AdapterStore& store, Product product, int layer)
    : projections_(place.model.spec.projections()),
      layer_(layer),
      scale_(place.model.adapter.scale()),
      frozen_(take_frozen(place, place.model.outputs(product), place.model.inputs(product))) {
  std::erase_if(projections_, [&](const Projection& projection) { return projection.product != product; });
  const std::vector<Projection> adapted = place.model.adapted(product);
  a_ = store.take_stacked_a(adapted, layer);
  for (const Projection& projection : adapted) {
    const DropoutMask mask{RandomKey{}.with(projection.path(layer)), static_cast<float>(place.model.adapter.dropout)};
    adapters_.push_back({projection.first_output, std::ssize(adapters_) * place.model.stored_rank(),
                         store.take_b(projection, layer), mask});
  }
}

void Linear::load(const Loader& loader) const {
  for (const Projection& projection : projections_) {
    loader.load(projection.path(layer_) + ".weight", frozen_.output_range(projection.first_output, projection.outputs));
  }
}

Tensor Linear::dropped(const Pass& pass, const Adapter& adapter, const Tensor& input) {
  const Tensor result = pass.view(pass.scratch.dropped, input.columns);
  pass.backend.drop(input, {adapter.mask, pass.token_keys}, result, Write::replace);
  return result;
}

void Linear::reduce(const Pass& pass, const LinearInput& input) const {
  const Tensor& values = input.operand.values;
  if (drops(pass)) {
    // As in PEFT, each projection has a mask of its own.
    for (const Adapter& adapter : adapters_) {
      pass.backend.multiply(dropped(pass, adapter, values), transpose(adapter.rows_in(a_.value)), 1,
                            adapter.ranks_in(input.low_rank), Write::replace);
    }
  } else if (!adapters_.empty()) {
    pass.backend.multiply(values, transpose(a_.value), 1, input.low_rank, Write::replace);
  }
}

Pending Linear::forward(const Pass& pass, const LinearInput& input, const Tensor& result) const {
  reduce(pass, input);
  if (!adapters_.empty() && adapters_.size() < projections_.size()) pass.backend.zero(result);
  for (const Adapter& adapter : adapters_) {
    pass.backend.multiply(adapter.ranks_in(input.low_rank), transpose(adapter.b.value), scale_,
                          adapter.outputs_in(result), Write::replace);
  }
  return pass.backend.multiply_frozen(input.operand, frozen_, Direction::forward, pass.scratch.expansion, result,
                                      adapters_.empty() ? Write::replace : Write::add);
}

void Linear::add_adapter_gradients(const Pass& pass, const LinearInput& input, const Operand& result_gradient) const {
  Backend& backend = pass.backend;
  const Tensor low_rank_gradient = pass.view(pass.scratch.low_rank_gradient, a_.value.rows);
  for (const Adapter& adapter : adapters_) {
    const Tensor incoming = adapter.outputs_in(result_gradient.values);
    backend.multiply(transpose(incoming), adapter.ranks_in(input.low_rank), scale_, adapter.b.gradient, Write::add);
    backend.multiply(incoming, adapter.b.value, scale_, adapter.ranks_in(low_rank_gradient), Write::replace);
  }
  if (drops(pass)) {
    for (const Adapter& adapter : adapters_) {
      backend.multiply(transpose(adapter.ranks_in(low_rank_gradient)), dropped(pass, adapter, input.operand.values), 1,
                       adapter.rows_in(a_.gradient), Write::add);
    }
  } else if (!adapters_.empty()) {
    backend.multiply(transpose(low_rank_gradient), input.operand.values, 1, a_.gradient, Write::add);
  }
}

Pending Linear::backward(const Pass& pass, const LinearInput& input, const Operand& result_gradient,
                         const Tensor& input_gradient) const {
  Backend& backend = pass.backend;
  add_adapter_gradients(pass, input, result_gradient);
  const Tensor low_rank_gradient = pass.view(pass.scratch.low_rank_gradient, a_.value.rows);
  if (drops(pass)) {
    const Tensor unmasked = pass.view(pass.scratch.dropped, input_gradient.columns);
    for (const Adapter& adapter : adapters_) {
      backend.multiply(adapter.ranks_in(low_rank_gradient), adapter.rows_in(a_.value), 1, unmasked, Write::replace);
      backend.drop(unmasked, {adapter.mask, pass.token_keys}, input_gradient,
                   adapter.first_rank == 0 ? Write::replace : Write::add);
    }
  } else if (!adapters_.empty()) {
    backend.multiply(low_rank_gradient, a_.value, 1, input_gradient, Write::replace);
  }
  return backend.multiply_frozen(result_gradient, frozen_, Direction::backward, pass.scratch.expansion, input_gradient,
                                 adapters_.empty() ? Write::replace : Write::add);
}

}  // namespace pptrain
