#pragma once

#include <set>

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/formats/safetensors.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

/// A weight that the checkpoint has in NF4.
struct PackedWeight {
  StoredMatrix codes;
  StoredMatrix scales;
};

/// Where a model's frozen weights come from.
class WeightSource {
 public:
  WeightSource() = default;
  WeightSource(const WeightSource&) = delete;
  WeightSource& operator=(const WeightSource&) = delete;
  virtual ~WeightSource() = default;

  virtual bool has(const std::string& name) const = 0;
  /// A weight that has tensor_names::scales_of is stored in NF4, and gives its codes as bytes.
  virtual StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) = 0;

  /// A model that ties its embedding and its head may store only one of them.
  StoredMatrix stored(const TensorSpec& tensor, const ModelSpec& spec);
  /// Empty unless it is stored so.
  std::optional<PackedWeight> packed(const TensorSpec& tensor);
};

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
