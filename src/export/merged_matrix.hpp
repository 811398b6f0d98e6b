#pragma once

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Writes the linear weights of a model with its adapter added, a slice of rows at a time.
class MatrixMerger {
 public:
  MatrixMerger(WeightSource& weights, const AdapterReader& adapter);

  /// The adapter is added to the values that `weight` has in its format.
  void write(const TensorSpec& weight, DType type, File& file);

 private:
  WeightSource& weights_;
  const AdapterReader& adapter_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace pptrain
