#include "pptrain/model/lora.hpp"

namespace pptrain {
namespace {

using WeightsByMatmul = std::map<int, std::vector<const TensorSpec*>>;

int64_t matrices_in(const TensorSpec& weight) { return std::max(weight.experts, 1); }

WeightsByMatmul adapted_weights(const ModelSpec& model, const AdapterSpec& spec, std::span<const int> layers) {
  WeightsByMatmul adapted;
  for (const int layer : layers) {
    for (const TensorSpec& tensor : model.tensors.of_layer(layer)) {
      if (spec.adapts(tensor)) adapted[tensor.projection->matmul].push_back(&tensor);
    }
  }
  return adapted;
}

std::vector<ParameterSpec> list_parameters(const WeightsByMatmul& adapted, const AdapterSpec& spec) {
  std::vector<ParameterSpec> parameters;
  for (const auto& [matmul, weights] : adapted) {
    const int layer = weights[0]->layer;
    ParameterSpec stacked_a{.names = {},
                            .layer = layer,
                            .group = OptimizerGroup::base_rate,
                            .rows = matrices_in(*weights[0]) * weights[0]->columns,
                            .columns = std::ssize(weights) * spec.stored_rank(),
                            .transposed = true,
                            .stacked = matrices_in(*weights[0])};
    for (const TensorSpec* weight : weights) {
      stacked_a.names.push_back(adapter_tensor_name(*weight, LoraPart::a));
      parameters.push_back({{adapter_tensor_name(*weight, LoraPart::b)},
                            layer,
                            OptimizerGroup::lora_plus,
                            weight->rows,
                            spec.stored_rank()});
      if (!spec.dora) continue;
      parameters.push_back({.names = {adapter_tensor_name(*weight, LoraPart::magnitudes)},
                            .layer = layer,
                            .group = OptimizerGroup::lora_plus,
                            .rows = 1,
                            .columns = weight->rows,
                            .in_fp32 = true});
    }
    parameters.push_back(stacked_a);
  }
  return parameters;
}

std::vector<AdapterTensor> token_rows_in(const ModelSpec& model, const AdapterSpec& spec, std::span<const int> layers) {
  std::vector<AdapterTensor> tensors;
  for (const TokenTable table : token_tables) {
    const AdapterTensor rows = token_rows_of(model, spec, table);
    if (rows.shape.rows > 0 && std::ranges::count(layers, rows.layer) > 0) tensors.push_back(rows);
  }
  return tensors;
}

std::vector<ParameterSpec> all_parameters(const ModelSpec& model, const AdapterSpec& spec,
                                          std::span<const int> layers) {
  std::vector<ParameterSpec> parameters = list_parameters(adapted_weights(model, spec, layers), spec);
  for (const AdapterTensor& rows : token_rows_in(model, spec, layers))
    parameters.insert(rows.table == TokenTable::head ? parameters.end() : parameters.begin(),
                      parameter_for_token_rows(rows));
  return parameters;
}

/// Half of a mean layer's parameters, within limits. It is the same for all stages, as the planner assumes.
int64_t offload_piece_for(const ModelSpec& model, const AdapterSpec& spec) {
  int64_t count = 0;
  for (const TensorSpec& tensor : model.tensors.all())
    count += spec.adapts(tensor) ? spec.stored_rank() * (tensor.rows + matrices_in(tensor) * tensor.columns) : 0;
  // The larger the pieces, the more of a layer with experts crosses the link while the layer before it is computed.
  const int64_t largest = model.tensors.has_experts() ? 8 * mebibyte : mebibyte;
  return std::min(largest, round_up(divide_up(count, 2 * int64_t{model.layer_count()}), 8));
}

}  // namespace

Adapter::Adapter(const Placement& place, size_t index, std::span<const int> layers, bool optimizer_on_host)
    : index_(index),
      parameters_(place, all_parameters(place.model.spec, place.model.adapters()[index], layers),
                  optimizer_on_host ? offload_piece_for(place.model.spec, place.model.adapters()[index]) : 0) {
  const AdapterSpec& spec = place.model.adapters()[index];
  for (const AdapterTensor& rows : token_rows_in(place.model.spec, spec, layers)) {
    if (rows.table == TokenTable::head) {
      head_rows_ = parameters_[rows.shape.name];
    } else {
      embedding_rows_.emplace(place, spec.tokens_in(rows.table), parameters_[rows.shape.name]);
    }
  }
  for (const auto& [matmul, weights] : adapted_weights(place.model.spec, spec, layers)) {
    LoraWeights& lora = by_matmul_[matmul];
    lora.a = parameters_[adapter_tensor_name(*weights[0], LoraPart::a)];
    lora.scale = spec.scale();
    const int64_t outputs = spec.dora ? place.model.spec.tensors.matmuls()[matmul].outputs : 0;
    for (Tensor* list : {&lora.gains, &lora.inverse_norms})
      *list = place.arena.take(Purpose::adapter, DType::f32, 1, outputs);
    for (const TensorSpec* weight : weights) {
      lora.projections.push_back(
          {weight->projection->first_output,
           std::ssize(lora.projections) * spec.stored_rank(),
           parameters_[adapter_tensor_name(*weight, LoraPart::b)],
           {RandomKey{}.with(weight->module()), static_cast<float>(spec.dropout)},
           spec.dora ? parameters_[adapter_tensor_name(*weight, LoraPart::magnitudes)] : Parameter{}});
    }
  }
}

const LoraWeights* Adapter::find(int matmul) const {
  const auto found = by_matmul_.find(matmul);
  return found == by_matmul_.end() ? nullptr : &found->second;
}

void Adapter::clear(Backend& backend) const {
  parameters_.clear(backend);
  for (const auto& [matmul, lora] : by_matmul_) {
    // Projections without an adapter keep this gain.
    if (lora.has_magnitudes()) backend.upload(std::vector(lora.gains.columns, 1.0F).data(), lora.gains);
  }
}

std::vector<Adapter> take_adapters(const Placement& place, std::span<const int> layers, bool optimizer_on_host) {
  std::vector<Adapter> adapters;
  adapters.reserve(place.model.adapters().size());
  while (adapters.size() < place.model.adapters().size())
    adapters.emplace_back(place, adapters.size(), layers, optimizer_on_host);
  return adapters;
}

std::vector<float> initial_values(const AdapterTensor& tensor, uint64_t seed) {
  std::vector<float> values(tensor.shape.rows * tensor.shape.columns);
  if (tensor.part != LoraPart::a) return values;
  const RandomKey key = random_key(seed, tensor.shape.name);
  const float bound = 1.0F / std::sqrt(static_cast<float>(tensor.shape.columns));
  for (size_t i = 0; i < values.size(); ++i) values[i] = key.with(i).uniform() * bound;
  return values;
}

}  // namespace pptrain
