#pragma once

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Writes the linear weights of a model with its adapter added, a slice of rows at a time.
class MatrixMerger {
 public:
  /// The adapter is added to the weights as `rounding` leaves them.
  MatrixMerger(const ModelSpec& spec, WeightSource& weights, const AdapterReader& adapter, Quantization rounding);

  /// `index` is a position in ModelSpec::projections().
  void write(int layer, size_t index, DType type, File& file);

 private:
  const ModelSpec& spec_;
  WeightSource& weights_;
  const AdapterReader& adapter_;
  Quantization rounding_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace pptrain
