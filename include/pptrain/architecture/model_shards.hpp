#pragma once

#include "pptrain/formats/safetensors.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

/// Whether it has this shape, apart from dimensions of 1.
bool has_sizes(const TensorEntry& entry, std::vector<int64_t> shape);
/// Whether it has one byte for each place in its shape.
bool holds_bytes(const TensorEntry& entry);

/// A checkpoint as it is stored, with all its parts. A shard is opened, and downloaded, only when it is asked for.
class ModelShards {
 public:
  explicit ModelShards(ModelFiles& files);

  std::string model_name() const { return files_.name(); }
  const std::map<std::string, std::string>& shard_by_tensor() const { return shard_of_; }
  bool has(const std::string& tensor) const { return shard_of_.contains(tensor); }
  /// The parts of one weight may lie in different shards.
  const SafetensorsReader& shard_of(const std::string& tensor);
  void open_all();

 private:
  const SafetensorsReader& open(const std::string& shard);

  ModelFiles& files_;
  std::map<std::string, std::string> shard_of_;
  std::map<std::string, SafetensorsReader> shards_;
};

}  // namespace pptrain
