#include "pptrain/formats/model_weights.hpp"

#include "pptrain/formats/json.hpp"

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

}  // namespace

ModelWeights::ModelWeights(ModelFiles& files) : files_(files) {
  // Like transformers, prefer the single file: an index beside it is left over from an earlier save.
  const auto index = files.find_local(single_file) ? std::nullopt : files.find(index_file);
  if (index) {
    shard_of_ = read_json_file(*index, read_index);
  } else {
    for (const std::string& name : open(single_file).names()) shard_of_[name] = single_file;
  }
}

const SafetensorsReader& ModelWeights::open(const std::string& shard) {
  if (!shards_.contains(shard)) {
    shards_.emplace(shard, files_.require(shard, "pptrain needs all its weights, in the safetensors format"));
  }
  return shards_.at(shard);
}

void ModelWeights::open_all_shards() {
  for (const auto& [tensor, shard] : shard_of_) open(shard);
}

StoredMatrix ModelWeights::matrix(const std::string& name, int64_t rows, int64_t columns) {
  if (!has(name)) {
    refuse("the model {} has no tensor {}. Check that its config.json belongs to its weights", files_.name(), name);
  }
  return open(shard_of_.at(name)).matrix(name, rows, columns, "config.json");
}

DType ModelWeights::stored_type(const ModelSpec& spec) {
  const Projection first = spec.projections().front();
  return matrix(first.path(0) + ".weight", first.outputs, first.inputs).type;
}

void ModelWeights::check_all_used(const ModelSpec& spec) const {
  std::set<std::string> used{tensor_names::embedding, tensor_names::final_norm, tensor_names::head};
  for (int layer = 0; layer < spec.layers; ++layer) {
    used.insert({tensor_names::attention_norm(layer), tensor_names::mlp_norm(layer)});
    for (const Projection& projection : spec.projections()) used.insert(projection.path(layer) + ".weight");
  }
  for (const auto& [name, shard] : shard_of_) {
    // Early conversions stored RoPE's frequencies, which follow from the config.
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    refuse("the model {} has a tensor {}, which its config.json gives no place. Check that they belong together",
           files_.name(), name);
  }
}

}  // namespace pptrain
