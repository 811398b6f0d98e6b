#include "pptrain/architecture/tensor_table.hpp"

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

/// PEFT wraps the module of the experts once for each of its parameters, and first for gate_up_proj.
std::string experts_adapter_name(const std::string& projection) {
  const std::string module = projection.substr(0, projection.rfind('.'));
  return projection.ends_with("gate_up_proj") ? module + ".base_layer" : module;
}

}  // namespace

int64_t RowOrder::stored_row(int64_t row, int64_t outputs) const {
  if (run == 0) return row;
  const int64_t within_half = row % (outputs / 2);
  const bool in_second_run = (row % outputs >= outputs / 2) != swaps_halves;
  return row - row % outputs + (within_half / run * 2 + (in_second_run ? 1 : 0)) * run + within_half % run;
}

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

void TensorTable::add_plain(int layer, const std::string& name, int64_t rows, int64_t columns) {
  if (!name.empty()) add({tensor_names::of(layer, name), rows, columns, layer});
}

void TensorTable::add_norms(int layer, const BranchNorms& norms, int64_t hidden) {
  add_norm(layer, norms.input, hidden);
  if (norms.output) add_norm(layer, *norms.output, hidden);
}

void TensorTable::add_linear(int layer, const LinearSpec& linear, std::string_view adapter_prefix) {
  int64_t first_output = 0;
  const bool routed = linear.experts > 0;
  const int64_t copies = routed ? linear.experts : 1;
  for (const auto& [name, gguf_name, outputs, gguf_head_size, order] : linear.projections) {
    const ProjectionInfo info{
        .matmul = static_cast<int>(matmuls_.size()),
        .first_output = first_output,
        .target = routed ? experts_target : name.substr(name.rfind('.') + 1),
        .adapter_name = fmt::format("{}.{}.{}", adapter_prefix, layer, routed ? experts_adapter_name(name) : name),
        .gguf_name = fmt::format("blk.{}.{}.weight", layer, gguf_name),
        .gguf_head_size = gguf_head_size,
        .stored_transposed = linear.stored_transposed};
    add({tensor_names::of(layer, name), copies * outputs, linear.inputs, layer, Quantization::none, info,
         linear.experts, order});
    if (linear.has_bias)
      add({tensor_names::of(layer, name, "bias"),
           copies,
           outputs,
           layer,
           Quantization::none,
           {},
           linear.experts,
           order});
    first_output += outputs;
  }
  matmuls_.push_back({layer, linear.label, linear.inputs, first_output, linear.experts});
}

void TensorTable::add_block(int layer, const AttentionSpec& block, int64_t hidden, std::string_view adapter_prefix) {
  add_norms(layer, block.norms, hidden);
  add_linear(layer, block.qkv, adapter_prefix);
  add_linear(layer, block.output, adapter_prefix);
  add_plain(layer, block.sinks, 1, block.heads.query_heads);
  if (!block.head_norms) return;
  add_norm(layer, block.head_norms->queries, block.heads.size);
  add_norm(layer, block.head_norms->keys, block.heads.size);
}

void TensorTable::add_block(int layer, const MlpSpec& block, int64_t hidden, std::string_view adapter_prefix) {
  add_norms(layer, block.norms, hidden);
  add_linear(layer, block.gate_up, adapter_prefix);
  add_linear(layer, block.down, adapter_prefix);
}

void TensorTable::add_block(int layer, const DeltaRuleSpec& block, int64_t hidden, std::string_view adapter_prefix) {
  add_norms(layer, block.norms, hidden);
  add_linear(layer, block.qkvz, adapter_prefix);
  add_linear(layer, block.output, adapter_prefix);
  add_plain(layer, block.convolution, block.qkv_width(), block.convolution_taps);
  add_plain(layer, block.beta_weights, block.value_heads, hidden);
  add_plain(layer, block.decay_weights, block.value_heads, hidden);
  add_plain(layer, block.decay_bias, 1, block.value_heads);
  add_plain(layer, block.decay_log, 1, block.value_heads);
  add_norm(layer, block.head_norm, block.value_size);
}

void TensorTable::add_block(int layer, const ExpertsSpec& block, int64_t hidden, std::string_view adapter_prefix) {
  add_norms(layer, block.norms, hidden);
  if (block.routed_norm) add_norm(layer, *block.routed_norm, hidden);
  const RouterSpec& router = block.router;
  if (router.norm) add_norm(layer, *router.norm, hidden);
  add_plain(layer, router.name, block.count(), hidden);
  if (router.has_bias) add({tensor_names::of(layer, router.name, "bias"), 1, block.count(), layer});
  add_plain(layer, router.choice_bias, 1, block.count());
  add_plain(layer, router.expert_scales, 1, block.count());
  add_linear(layer, block.gate_up, adapter_prefix);
  add_linear(layer, block.down, adapter_prefix);
  if (!block.shared) return;
  if (block.shared->norms) add_norms(layer, *block.shared->norms, hidden);
  add_linear(layer, block.shared->gate_up, adapter_prefix);
  add_linear(layer, block.shared->down, adapter_prefix);
  add_plain(layer, block.shared->gate, 1, hidden);
}

void TensorTable::add_layer(int layer, const LayerSpec& spec, int64_t hidden, std::string_view adapter_prefix) {
  const size_t first = tensors_.size();
  const auto add_any = [&](const auto& block) { add_block(layer, block, hidden, adapter_prefix); };
  std::visit(add_any, spec.mixer);
  std::visit(add_any, spec.feed_forward);
  add_plain(layer, spec.output_scale, 1, 1);
  layer_spans_.emplace_back(first, tensors_.size() - first);
}

void TensorTable::set_format(Quantization format) {
  for (TensorSpec& tensor : tensors_) {
    if (tensor.projection) tensor.format = format;
  }
}

void TensorTable::set_experts_format(Quantization format) {
  for (TensorSpec& tensor : tensors_) {
    if (tensor.projection && tensor.experts > 0) tensor.format = format;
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

bool TensorTable::has_experts() const {
  return std::ranges::any_of(matmuls_, [](const MatmulSpec& matmul) { return matmul.experts > 0; });
}

}  // namespace pptrain
