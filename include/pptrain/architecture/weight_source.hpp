#pragma once

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// A weight that the checkpoint has in the device's format.
struct PackedWeight {
  StoredMatrix codes;
  StoredMatrix scales;
};

/// Where a model's frozen weights come from, in the shapes and row orders of its tensor table.
class WeightSource {
 public:
  WeightSource() = default;
  WeightSource(const WeightSource&) = delete;
  WeightSource& operator=(const WeightSource&) = delete;
  virtual ~WeightSource() = default;

  virtual bool has(const std::string& name) const = 0;
  /// A weight that has tensor_names::scales_of is stored in 4 bits, and gives its codes as bytes.
  virtual StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) = 0;

  /// A model that ties its embedding and its head may store only one of them. Both grow to the spec's vocabulary.
  StoredMatrix stored(const TensorSpec& tensor, const ModelSpec& spec);
  /// Empty unless it is stored so.
  std::optional<PackedWeight> packed(const TensorSpec& tensor);
};

}  // namespace pptrain
