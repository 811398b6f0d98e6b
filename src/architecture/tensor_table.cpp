#include "pptrain/architecture/tensor_table.hpp"

#include "pptrain/base/error.hpp"

namespace pptrain {

int64_t LinearSpec::outputs() const {
  int64_t sum = 0;
  for (const Projection& projection : projections) sum += projection.outputs;
  return sum;
}

std::string tensor_names::of(int layer, std::string_view part, std::string_view ending) {
  return layer == no_layer ? fmt::format("model.{}.{}", part, ending)
                           : fmt::format("model.layers.{}.{}.{}", layer, part, ending);
}

void TensorTable::add(TensorSpec tensor) {
  // Both blocks of a parallel layer may name the same norm.
  if (places_.emplace(tensor.name, tensors_.size()).second) tensors_.push_back(std::move(tensor));
}

void TensorTable::add_norm(int layer, const NormSpec& norm, int64_t width) {
  add({tensor_names::of(layer, norm.name), norm.rows, width, layer});
}

void TensorTable::add_norms(int layer, const BranchNorms& norms, int64_t hidden) {
  add_norm(layer, norms.input, hidden);
  if (norms.output) add_norm(layer, *norms.output, hidden);
}

void TensorTable::add_linear(int layer, const LinearSpec& linear, std::string_view adapter_prefix) {
  int64_t first_output = 0;
  for (const auto& [name, gguf_name, outputs, gguf_head_size] : linear.projections) {
    const ProjectionInfo info{.matmul = static_cast<int>(matmuls_.size()),
                              .first_output = first_output,
                              .target = name.substr(name.rfind('.') + 1),
                              .adapter_name = fmt::format("{}.{}.{}", adapter_prefix, layer, name),
                              .gguf_name = fmt::format("blk.{}.{}.weight", layer, gguf_name),
                              .gguf_head_size = gguf_head_size};
    add({tensor_names::of(layer, name), outputs, linear.inputs, layer, Quantization::none, info});
    if (linear.has_bias) add({tensor_names::of(layer, name, "bias"), 1, outputs, layer});
    first_output += outputs;
  }
  matmuls_.push_back({layer, linear.label, linear.inputs, first_output});
}

void TensorTable::add_block(int layer, const AttentionSpec& block, int64_t hidden, std::string_view adapter_prefix) {
  add_norms(layer, block.norms, hidden);
  add_linear(layer, block.qkv, adapter_prefix);
  add_linear(layer, block.output, adapter_prefix);
  if (!block.head_norms) return;
  add_norm(layer, block.head_norms->queries, block.heads.size);
  add_norm(layer, block.head_norms->keys, block.heads.size);
}

void TensorTable::add_block(int layer, const MlpSpec& block, int64_t hidden, std::string_view adapter_prefix) {
  add_norms(layer, block.norms, hidden);
  add_linear(layer, block.gate_up, adapter_prefix);
  add_linear(layer, block.down, adapter_prefix);
}

void TensorTable::add_layer(int layer, const LayerSpec& spec, int64_t hidden, std::string_view adapter_prefix) {
  const size_t first = tensors_.size();
  const auto add_any = [&](const auto& block) { add_block(layer, block, hidden, adapter_prefix); };
  std::visit(add_any, spec.mixer);
  std::visit(add_any, spec.feed_forward);
  layer_spans_.emplace_back(first, tensors_.size() - first);
}

void TensorTable::set_format(Quantization format) {
  for (TensorSpec& tensor : tensors_) {
    if (tensor.projection) tensor.format = format;
  }
}

std::span<const TensorSpec> TensorTable::of_layer(int layer) const {
  return all().subspan(layer_spans_[layer].first, layer_spans_[layer].second);
}

const TensorSpec* TensorTable::find(const std::string& name) const {
  const auto found = places_.find(name);
  return found == places_.end() ? nullptr : &tensors_[found->second];
}

const TensorSpec& TensorTable::at(const std::string& name) const {
  const TensorSpec* tensor = find(name);
  expect(tensor != nullptr, "the table to have each tensor that a block reads");
  return *tensor;
}

std::vector<std::string> TensorTable::targets() const {
  std::vector<std::string> names;
  for (const TensorSpec& tensor : tensors_) {
    if (tensor.projection && std::ranges::count(names, tensor.projection->target) == 0)
      names.push_back(tensor.projection->target);
  }
  return names;
}

bool TensorTable::has_format(Quantization format) const {
  return std::ranges::any_of(tensors_,
                             [&](const TensorSpec& tensor) { return tensor.projection && tensor.format == format; });
}

}  // namespace pptrain
