#include "pptrain/architecture/model_weights.hpp"

#include "pptrain/base/json.hpp"
#include "pptrain/formats/bitsandbytes.hpp"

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
  const Projection first = spec.projections().front();
  return matrix(first.path(0) + ".weight", first.outputs, first.inputs).type;
}

void ModelWeights::check_all_used(const ModelSpec& spec) const {
  std::set<std::string> used{tensor_names::embedding, tensor_names::final_norm, tensor_names::head};
  for (int layer = 0; layer < spec.layers; ++layer) {
    for (int norm = 0; norm <= static_cast<int>(LayerNorm::keys); ++norm)
      used.insert(tensor_names::norm(spec, layer, static_cast<LayerNorm>(norm)));
    for (const Projection& projection : spec.projections()) {
      const std::string weight = projection.path(layer) + ".weight";
      used.insert(weight);
      if (spec.has_bias(projection.product)) used.insert(projection.path(layer) + ".bias");
      if (!spec.prequantized) continue;
      for (const char* ending : quantized_endings) used.insert(weight + ending);
      if (has(weight) && !has(tensor_names::scales_of(weight))) {
        refuse(
            "the model {} keeps {} in 16 bits and others in 4. Use a checkpoint in which all layers are quantized "
            "(Unsloth's -bnb-4bit, not -unsloth-bnb-4bit), or the original",
            files_.name(), weight);
      }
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
