#pragma once

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Streams frozen weights to the device a slice at a time, so that the host never holds a whole matrix.
struct Loader {
  Backend& backend;
  WeightSource& source;
  Tensor staging;  ///< on the device, for weights on their way to being quantized

  void load(const std::string& name, const Tensor& destination) const;
  void load(const std::string& name, const FrozenMatrix& destination) const;
  /// A weight that all heads share fills each row of `destination`.
  void load_norm(const std::string& name, const ModelSpec& spec, const Tensor& destination) const;
};

}  // namespace pptrain
