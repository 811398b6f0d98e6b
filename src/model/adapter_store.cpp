#include "pptrain/model/adapter_store.hpp"

#include <algorithm>
#include <utility>

namespace pptrain {

AdapterStore::AdapterStore(const Placement& place, int layers) : rank_(place.model.stored_rank()) {
  int64_t count = 0;
  for (const Product product : all_products) {
    for (const Projection& adapted : place.model.adapted(product)) {
      count += layers * rank_ * (adapted.inputs + adapted.outputs);
    }
  }
  const auto flat = [&](DType type) { return place.arena.take(Purpose::adapter, type, 1, count); };
  state_ = {flat(DType::f32), flat(DType::f32), flat(DType::f32), flat(DType::f32), {}};
  state_.working = place.precision == DType::f32 ? state_.master : flat(place.precision);
}

AdapterStore::Place AdapterStore::take(std::string name, int64_t rows, int64_t columns) {
  return places_[std::move(name)] = {std::exchange(taken_, taken_ + rows * columns), rows, columns};
}

Parameter AdapterStore::take_stacked_a(std::span<const Projection> projections, int layer) {
  Place stacked{taken_, 0, 0};
  for (const Projection& projection : projections) {
    stacked.rows += take(adapter_tensor_name(projection, layer, LoraFactor::a), rank_, projection.inputs).rows;
    stacked.columns = projection.inputs;
  }
  return parameter_at(stacked);
}

Parameter AdapterStore::take_b(const Projection& projection, int layer) {
  return parameter_at(take(adapter_tensor_name(projection, layer, LoraFactor::b), projection.outputs, rank_));
}

void AdapterStore::clear(Backend& backend) const {
  for (const Tensor& flat : {state_.master, state_.gradient, state_.mean, state_.variance, state_.working}) {
    backend.zero(flat);
  }
}

void AdapterStore::write(Backend& backend, const MatrixShape& tensor, std::span<const float> values) const {
  const Place& place = places_.at(tensor.name);
  std::vector<float> padded(place.rows * place.columns);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    std::ranges::copy(values.subspan(row * tensor.columns, tensor.columns), &padded[row * place.columns]);
  }
  backend.upload(padded.data(), place.in(state_.master));
  upload_as(backend, padded.data(), DType::f32, place.in(state_.working));
}

std::vector<float> AdapterStore::read(Backend& backend, const MatrixShape& tensor) const {
  const Place& place = places_.at(tensor.name);
  std::vector<float> padded(place.rows * place.columns);
  backend.download(place.in(state_.master), padded.data());
  std::vector<float> values(tensor.rows * tensor.columns);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    std::copy_n(&padded[row * place.columns], tensor.columns, &values[row * tensor.columns]);
  }
  return values;
}

std::vector<float> initial_values(const AdapterTensor& tensor, uint64_t seed) {
  std::vector<float> values(tensor.shape.rows * tensor.shape.columns);
  if (tensor.factor == LoraFactor::b) return values;
  const RandomKey key = random_key(seed, tensor.shape.name);
  const float bound = 1.0F / std::sqrt(static_cast<float>(tensor.shape.columns));
  for (size_t i = 0; i < values.size(); ++i) values[i] = key.with(i).uniform() * bound;
  return values;
}

}  // namespace pptrain
