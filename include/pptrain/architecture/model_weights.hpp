#pragma once

#include <set>

#include "pptrain/architecture/weight_source.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

/// A model's safetensors shards. A shard is opened, and downloaded, only when a tensor in it is asked for.
class ModelWeights final : public WeightSource {
 public:
  explicit ModelWeights(ModelFiles& files);

  bool has(const std::string& name) const override { return stored_names_.contains(name); }
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) override;
  /// The type that the weights really have; config.json is not always right about it.
  DType stored_type(const ModelSpec& spec);
  /// Refuses tensors that the model would silently leave out, such as biases or further layers.
  void check_all_used(const ModelSpec& spec) const;
  void open_all_shards();

  // The checkpoint as it is stored, with all its parts.
  const std::map<std::string, std::string>& shard_by_stored_name() const { return shard_of_; }
  const std::string& stored_name(const std::string& name) const;
  const SafetensorsReader& open(const std::string& shard);

 private:
  ModelFiles& files_;
  std::map<std::string, std::string> shard_of_;
  std::map<std::string, std::string> stored_names_;  ///< by the names that a text-only checkpoint has
  std::map<std::string, SafetensorsReader> shards_;
};

}  // namespace pptrain
