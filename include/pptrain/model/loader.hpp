#pragma once

#include "pptrain/architecture/weight_source.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Streams frozen weights to the device a slice at a time, so that the host never holds a whole matrix.
struct Loader {
  Backend& backend;
  WeightSource& source;
  const ModelSpec& spec;
  Tensor staging;  ///< on the device, for weights on their way to being quantized

  void load(const TensorSpec& tensor, const Tensor& destination) const;
  void load(const TensorSpec& tensor, const FrozenMatrix& destination) const;
  /// Each value times `scale`, plus `offset`, in f32. A tensor of one row fills every row of `destination`.
  void load_small(const TensorSpec& tensor, float scale, float offset, const Tensor& destination) const;
};

}  // namespace pptrain
