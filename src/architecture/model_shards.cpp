#include "pptrain/architecture/model_shards.hpp"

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

}  // namespace

bool has_sizes(const TensorEntry& entry, std::vector<int64_t> shape) {
  std::vector<int64_t> own = entry.shape;
  std::erase(own, 1);
  std::erase(shape, 1);
  return own == shape;
}

bool holds_bytes(const TensorEntry& entry) {
  double count = 1;  // a double, so that no shape overflows it
  for (const int64_t size : entry.shape) count *= static_cast<double>(std::max<int64_t>(size, 0));
  return count == static_cast<double>(entry.bytes);
}

ModelShards::ModelShards(ModelFiles& files) : files_(files) {
  // Like transformers, prefer the single file: an index beside it is left over from an earlier save.
  if (const auto index = files.find_local(single_file) ? std::nullopt : files.find(index_file)) {
    shard_of_ = read_json_file(*index, read_index);
  } else {
    for (const std::string& tensor : open(single_file).names()) shard_of_[tensor] = single_file;
  }
}

const SafetensorsReader& ModelShards::open(const std::string& shard) {
  if (!shards_.contains(shard)) {
    shards_.emplace(shard, files_.require(shard, "pptrain needs all its weights, in the safetensors format"));
  }
  return shards_.at(shard);
}

const SafetensorsReader& ModelShards::shard_of(const std::string& tensor) {
  if (!has(tensor)) {
    refuse("the model {} has no tensor {}. Check that its config.json belongs to its weights", files_.name(), tensor);
  }
  return open(shard_of_.at(tensor));
}

void ModelShards::open_all() {
  for (const auto& [tensor, shard] : shard_of_) open(shard);
}

}  // namespace pptrain
