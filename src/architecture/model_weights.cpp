#include "pptrain/architecture/model_weights.hpp"

#include <fmt/ranges.h>

#include <set>

#include "bitsandbytes.hpp"
#include "fp8.hpp"
#include "pptrain/architecture/stored_views.hpp"
#include "pptrain/base/error.hpp"
#include "stored_names.hpp"

namespace pptrain {
namespace {

/// Of an MXFP4 tensor's codes, whose name ends in "_blocks".
std::string mxfp4_scales_of(const std::string& codes) { return codes.substr(0, codes.rfind('_')) + "_scales"; }

void require_shape(const TensorEntry& entry, const std::vector<int64_t>& shape) {
  if (has_sizes(entry, shape)) return;
  refuse("the model's {} has the shape [{}], but config.json asks for [{}]. Check that they belong to the same model",
         entry.name, fmt::join(entry.shape, ", "), fmt::join(shape, ", "));
}

/// With `per_block` bytes for each block of the weight.
StoredMatrix mxfp4_bytes(ModelShards& shards, const std::string& name, const TensorSpec& weight, int64_t per_block) {
  const SafetensorsReader& shard = shards.shard_of(name);
  const TensorEntry& entry = shard.entry(name);
  const int64_t blocks = weight.columns / weights_per_scale(Quantization::mxfp4);
  require_shape(entry, {weight.experts, weight.outputs(), blocks, per_block});
  if (entry.type != "U8" || !holds_bytes(entry))
    refuse("the model's {} does not hold the bytes of MXFP4. Download the model again", name);
  return {shard.bytes(name).read, DType::u8, weight.rows, blocks * per_block};
}

/// Of tensors that are not stored as a plain matrix, such as fused experts and convolutions.
StoredMatrix floats_in_any_shape(const SafetensorsReader& shard, const StoredPart& part) {
  const TensorEntry& entry = shard.entry(part.name);
  const std::vector<int64_t> shape = part.plain_shape();
  if (!entry.float_type() || (entry.shape.size() < 3 && !part.is_fused()))
    return shard.matrix(part.name, part.rows, part.tensor->columns, "config.json");
  require_shape(entry, shape);
  return {shard.bytes(part.name).read, *entry.float_type(), part.rows * part.tensor->columns / shape.back(),
          shape.back()};
}

/// A bias has its outputs in its columns.
StoredMatrix in_device_order(const StoredMatrix& stored, const TensorSpec& tensor) {
  if (tensor.projection || tensor.order.run == 0) return reordered(stored, tensor.order, tensor.outputs());
  const StoredMatrix column{stored.read, stored.type, stored.rows * stored.columns, 1};
  return {reordered(column, tensor.order, stored.columns).read, stored.type, stored.rows, stored.columns};
}

/// The tensor that `name` stands for: itself, or the weight whose scales it names.
const TensorSpec* tensor_behind(const std::string& name, const ModelSpec& spec) {
  return spec.tensors.find(name.ends_with(tensor_names::scales_of("")) ? name.substr(0, name.rfind('.')) : name);
}

}  // namespace

std::vector<int64_t> StoredPart::plain_shape() const {
  if (!is_fused()) return {rows, tensor->columns};
  if (is_transposed()) return {tensor->experts, tensor->columns, tensor->outputs()};
  return {tensor->experts, tensor->outputs(), tensor->columns};
}

ModelWeights::ModelWeights(ModelFiles& files, const ModelSpec& spec) : spec_(spec), shards_(files) {
  for (const auto& [stored, shard] : shards_.shard_by_tensor()) {
    if (const std::string name = table_name_of(stored, spec); !name.empty()) stored_names_[name] = stored;
  }
}

std::string ModelWeights::stored_name(const std::string& name) const {
  const auto found = stored_names_.find(name);
  return found == stored_names_.end() ? name : found->second;
}

std::vector<StoredPart> ModelWeights::parts_of(const TensorSpec& tensor) const {
  const StoredPart whole{&tensor, stored_name(tensor.name), 0, tensor.rows};
  if (!whole.is_fused() || whole.is_transposed() || shards_.has(whole.name)) return {whole};
  const std::string module = tensor.module().substr(0, tensor.module().rfind('.'));
  const std::vector<std::string> projections = expert_projections(tensor);
  const int64_t rows = tensor.outputs() / std::ssize(projections);
  std::vector<StoredPart> parts;
  for (int expert = 0; expert < tensor.experts; ++expert) {
    for (const std::string& projection : projections) {
      const std::string name = stored_name(fmt::format("{}.{}.{}.weight", module, expert, projection));
      parts.push_back({&tensor, name, std::ssize(parts) * rows, rows});
    }
  }
  return parts;
}

bool ModelWeights::is_packed(const std::string& stored) const {
  return stored.ends_with("_blocks") || shards_.has(tensor_names::scales_of(stored));
}

bool ModelWeights::has(const std::string& name) const {
  const TensorSpec* tensor = tensor_behind(name, spec_);
  if (!tensor) return false;
  const std::string first = parts_of(*tensor)[0].name;
  return shards_.has(first) && (name == tensor->name || is_packed(first));
}

std::vector<std::string> ModelWeights::companions_of(const std::string& stored) const {
  std::vector<std::string> names;
  if (spec_.stored_in_mxfp4 && stored.ends_with("_blocks")) names = {mxfp4_scales_of(stored)};
  if (spec_.prequantized) {
    for (const char* ending : quantized_endings) names.push_back(stored + ending);
  }
  if (spec_.stored_in_fp8) {
    // The activations' scales serve only kernels that compute in FP8.
    const std::string stem = stored.ends_with(".weight") ? stored.substr(0, stored.rfind('.') + 1) : stored + "_";
    names = {fp8_scales_of(stored), stem + "activation_scale", stem + "input_scale"};
  }
  std::erase_if(names, [&](const std::string& name) { return !shards_.has(name); });
  return names;
}

std::optional<StoredMatrix> ModelWeights::from_fp8(const std::string& stored) {
  if (!spec_.stored_in_fp8 || !shards_.has(fp8_scales_of(stored))) return std::nullopt;
  return dequantized_fp8(shards_, stored, spec_.fp8_block);
}

std::optional<PackedWeight> ModelWeights::packed_part(const StoredPart& part) {
  if (!is_packed(part.name)) return std::nullopt;
  const TensorSpec& weight = *part.tensor;
  if (weight.format == Quantization::mxfp4) {
    return PackedWeight{mxfp4_bytes(shards_, part.name, weight, weights_per_scale(weight.format) / 2),
                        mxfp4_bytes(shards_, mxfp4_scales_of(part.name), weight, 1)};
  }
  const QuantizedParts parts = [&](const std::string& ending) {
    return shards_.shard_of(part.name + ending).bytes(part.name + ending);
  };
  const StoredMatrix codes = quantized_codes(part.name, parts, part.rows, weight.columns / 2);
  return PackedWeight{codes, quantized_scales(part.name, parts, part.rows, weight.columns / block_size)};
}

StoredMatrix ModelWeights::values_of(const StoredPart& part) {
  const SafetensorsReader& shard = shards_.shard_of(part.name);
  const std::optional<StoredMatrix> dequantized = from_fp8(part.name);
  if (dequantized) require_shape(shard.entry(part.name), part.plain_shape());
  const StoredMatrix stored = dequantized ? *dequantized : floats_in_any_shape(shard, part);
  return part.is_transposed() ? each_transposed(stored, part.tensor->experts) : stored;
}

StoredMatrix ModelWeights::matrix(const std::string& name, int64_t /*rows*/, int64_t /*columns*/) {
  const TensorSpec* tensor = tensor_behind(name, spec_);
  expect(tensor != nullptr, "the table to have each tensor that is read");
  std::vector<StoredMatrix> matrices;
  for (const StoredPart& part : parts_of(*tensor)) {
    const std::optional<PackedWeight> packed_one = packed_part(part);
    matrices.push_back(!packed_one ? values_of(part) : (name == tensor->name ? packed_one->codes : packed_one->scales));
    if (matrices.back().type == matrices[0].type) continue;
    refuse("the model's {} is in {} and the experts before it in {}. Save the model again in one type", part.name,
           name_of(matrices.back().type), name_of(matrices[0].type));
  }
  return in_device_order(stacked(std::move(matrices)), *tensor);
}

DType ModelWeights::stored_type() {
  if (spec_.prequantized || spec_.stored_in_fp8) return spec_.stored_type;
  const TensorSpec& first = *std::ranges::find_if(
      spec_.tensors.all(), [](const TensorSpec& tensor) { return tensor.projection.has_value(); });
  return matrix(first.name, first.rows, first.columns).type;
}

void ModelWeights::require_all_packed(const StoredPart& part) const {
  if (!part.tensor->projection || !shards_.has(part.name) || is_packed(part.name)) return;
  if (part.tensor->format == Quantization::mxfp4) {
    refuse("the model {} has {} unquantized, but its config.json says MXFP4. Remove quantization_config there",
           shards_.model_name(), part.name);
  }
  if (!spec_.prequantized) return;
  refuse(
      "the model {} keeps {} in 16 bits and others in 4. Use a checkpoint in which all layers are quantized "
      "(Unsloth's -bnb-4bit, not -unsloth-bnb-4bit), or the original",
      shards_.model_name(), part.name);
}

void ModelWeights::check_all_used() const {
  std::set<std::string> used;
  for (const TensorSpec& tensor : spec_.tensors.all()) {
    for (const StoredPart& part : parts_of(tensor)) {
      require_all_packed(part);
      used.insert(part.name);
      if (spec_.prequantized && !tensor.projection) continue;
      for (const std::string& companion : companions_of(part.name)) used.insert(companion);
    }
  }
  for (const auto& [name, stored] : stored_names_) {
    // Early conversions stored RoPE's frequencies, which follow from the config.
    if (used.contains(stored) || name.ends_with("rotary_emb.inv_freq")) continue;
    refuse("the model {} has a tensor {}, which its config.json gives no place. Check that they belong together",
           shards_.model_name(), stored);
  }
}

}  // namespace pptrain
