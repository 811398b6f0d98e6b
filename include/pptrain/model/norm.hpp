#pragma once

#include "pptrain/model/loader.hpp"
#include "pptrain/model/placement.hpp"

namespace pptrain {

/// The weights of a norm of the hidden state.
class NormWeights {
 public:
  NormWeights(const Placement& place, int layer, const NormSpec& spec);

  void load(const Loader& loader) const { loader.load_small(*tensor_, 1, offset_, norm_.weight); }
  const Norm& norm() const { return norm_; }

 private:
  const TensorSpec* tensor_;
  float offset_;
  Norm norm_;
};

}  // namespace pptrain
