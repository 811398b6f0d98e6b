#include "pptrain/architecture/model_weights.hpp"

#include "bitsandbytes.hpp"
#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

const std::string single_file = "model.safetensors";
const std::string index_file = "model.safetensors.index.json";

std::map<std::string, std::string> read_index(const Json& index) {
  std::map<std::string, std::string> shard_of = index.at("weight_map");
  for (const auto& [tensor, shard] : shard_of) {
    if (fs::path(shard).has_parent_path())
      refuse("the shard {} lies in another folder. Put it beside this file", shard);
  }
  return shard_of;
}

/// The name that a text-only checkpoint has for it. Empty for the other parts of a multimodal one.
std::string text_name_of(const std::string& stored) {
  if (stored.starts_with("language_model.")) return stored.substr(stored.find('.') + 1);
  if (stored.starts_with("model.language_model."))
    return "model." + stored.substr(std::strlen("model.language_model."));
  const bool other_part =
      stored.find("vision_tower.") != std::string::npos || stored.find("multi_modal_projector.") != std::string::npos;
  return other_part ? "" : stored;
}

}  // namespace

StoredMatrix WeightSource::stored(const TensorSpec& tensor, const ModelSpec& spec) {
  const bool is_tied =
      spec.tied_embeddings && (tensor.name == tensor_names::embedding || tensor.name == tensor_names::head);
  if (!is_tied || has(tensor.name)) return matrix(tensor.name, tensor.rows, tensor.columns);
  return matrix(tensor.name == tensor_names::head ? tensor_names::embedding : tensor_names::head, tensor.rows,
                tensor.columns);
}

std::optional<PackedWeight> WeightSource::packed(const TensorSpec& tensor) {
  const std::string scales = tensor_names::scales_of(tensor.name);
  if (!has(scales)) return std::nullopt;
  return PackedWeight{matrix(tensor.name, tensor.rows, tensor.columns / weights_per_element(Quantization::nf4)),
                      matrix(scales, tensor.rows, tensor.columns / block_size)};
}

ModelWeights::ModelWeights(ModelFiles& files) : files_(files) {
  const auto add = [&](const std::string& stored, const std::string& shard) {
    shard_of_[stored] = shard;
    if (const std::string name = text_name_of(stored); !name.empty()) stored_names_[name] = stored;
  };
  // Like transformers, prefer the single file: an index beside it is left over from an earlier save.
  if (const auto index = files.find_local(single_file) ? std::nullopt : files.find(index_file)) {
    for (const auto& [stored, shard] : read_json_file(*index, read_index)) add(stored, shard);
  } else {
    for (const std::string& stored : open(single_file).names()) add(stored, single_file);
  }
}

const SafetensorsReader& ModelWeights::open(const std::string& shard) {
  if (!shards_.contains(shard)) {
    shards_.emplace(shard, files_.require(shard, "pptrain needs all its weights, in the safetensors format"));
  }
  return shards_.at(shard);
}

void ModelWeights::open_all_shards() {
  for (const auto& [name, shard] : shard_of_) open(shard);
}

const std::string& ModelWeights::stored_name(const std::string& name) const {
  if (!has(name)) {
    refuse("the model {} has no tensor {}. Check that its config.json belongs to its weights", files_.name(), name);
  }
  return stored_names_.at(name);
}

StoredMatrix ModelWeights::matrix(const std::string& name, int64_t rows, int64_t columns) {
  const std::string weight = name.ends_with(tensor_names::scales_of("")) ? name.substr(0, name.rfind('.')) : name;
  if (!has(tensor_names::scales_of(weight))) {
    const std::string& stored = stored_name(name);
    return open(shard_of_.at(stored)).matrix(stored, rows, columns, "config.json");
  }
  // The parts of one weight may lie in different shards.
  const QuantizedParts parts = [&](const std::string& ending) {
    const std::string& stored = stored_name(weight + ending);
    return open(shard_of_.at(stored)).bytes(stored);
  };
  return (name == weight ? quantized_codes : quantized_scales)(weight, parts, rows, columns);
}

DType ModelWeights::stored_type(const ModelSpec& spec) {
  if (spec.prequantized) return spec.stored_type;
  const TensorSpec& first =
      *std::ranges::find_if(spec.tensors.all(), [](const TensorSpec& tensor) { return tensor.projection.has_value(); });
  return matrix(first.name, first.rows, first.columns).type;
}

void ModelWeights::check_all_used(const ModelSpec& spec) const {
  std::set<std::string> used;
  for (const TensorSpec& tensor : spec.tensors.all()) {
    used.insert(tensor.name);
    if (!spec.prequantized || !tensor.projection) continue;
    for (const char* ending : quantized_endings) used.insert(tensor.name + ending);
    if (has(tensor.name) && !has(tensor_names::scales_of(tensor.name))) {
      refuse(
          "the model {} keeps {} in 16 bits and others in 4. Use a checkpoint in which all layers are quantized "
          "(Unsloth's -bnb-4bit, not -unsloth-bnb-4bit), or the original",
          files_.name(), tensor.name);
    }
  }
  for (const auto& [name, stored] : stored_names_) {
    // Early conversions stored RoPE's frequencies, which follow from the config.
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    refuse("the model {} has a tensor {}, which its config.json gives no place. Check that they belong together",
           files_.name(), stored);
  }
}

}  // namespace pptrain
