#pragma once

#include "pptrain/architecture/model_shards.hpp"
#include "pptrain/architecture/weight_source.hpp"

namespace pptrain {

/// A tensor of the checkpoint, which holds all or some rows of one in the table.
struct StoredPart {
  const TensorSpec* tensor = nullptr;
  std::string name;       ///< in the checkpoint
  int64_t first_row = 0;  ///< in the checkpoint's order of rows
  int64_t rows = 0;

  bool is_fused() const { return tensor->projection && tensor->experts > 0 && rows == tensor->rows; }
  bool is_transposed() const { return is_fused() && tensor->projection->stored_transposed; }
  /// In a checkpoint that is not quantized.
  std::vector<int64_t> plain_shape() const;
};

/// The tensors of a model's table, from whatever layout and format its checkpoint has. `spec` must outlive it.
class ModelWeights final : public WeightSource {
 public:
  ModelWeights(ModelFiles& files, const ModelSpec& spec);

  bool has(const std::string& name) const override;
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) override;
  /// The type that the weights really have; config.json is not always right about it.
  DType stored_type();
  /// Refuses tensors that the model would silently leave out, such as biases or further layers.
  void check_all_used() const;

  ModelShards& shards() { return shards_; }
  /// One, unless each expert has tensors of its own.
  std::vector<StoredPart> parts_of(const TensorSpec& tensor) const;
  /// Empty unless the part is stored in 4 bits.
  std::optional<PackedWeight> packed_part(const StoredPart& part);
  /// As [rows, inputs], unless the part is stored in 4 bits.
  StoredMatrix values_of(const StoredPart& part);
  /// The tensors that say how `stored` is quantized.
  std::vector<std::string> companions_of(const std::string& stored) const;
  /// In f32. Empty unless `stored` is in FP8.
  std::optional<StoredMatrix> from_fp8(const std::string& stored);

 private:
  std::string stored_name(const std::string& name) const;
  bool is_packed(const std::string& stored) const;
  void require_all_packed(const StoredPart& part) const;

  const ModelSpec& spec_;
  ModelShards shards_;
  std::map<std::string, std::string> stored_names_;  ///< of the text model, by names in the table's style
};

}  // namespace pptrain
