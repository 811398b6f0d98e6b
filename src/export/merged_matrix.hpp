#pragma once

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Writes the linear weights of a model with its adapter added, a slice of rows at a time.
class MatrixMerger {
 public:
  MatrixMerger(ModelWeights& weights, const AdapterReader& adapter);

  /// In the part's plain shape. The adapter is added to the values that its weight has in its format.
  void write(const StoredPart& part, DType type, File& file);

 private:
  using LoraValues = std::map<LoraPart, std::vector<float>>;
  /// With B as [experts * outputs, rank], in the checkpoint's order of rows.
  LoraValues& lora_of(const TensorSpec& weight);
  void add_lora(const TensorSpec& weight, LoraValues& lora, int64_t first_row, const Tensor& rows) const;

  ModelWeights& weights_;
  const AdapterReader& adapter_;
  std::unique_ptr<Backend> backend_;
  std::map<const TensorSpec*, LoraValues> held_;  ///< of one layer, whose experts' matrices take turns in a shard
};

}  // namespace pptrain
