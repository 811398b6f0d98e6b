#pragma once

#include "pptrain/backend/experts.hpp"
#include "pptrain/model/loader.hpp"
#include "pptrain/model/pass.hpp"

namespace pptrain {

/// A router's matmul and lists. A shared expert's gate is one more row of that matmul, after the experts'.
class RouterWeights {
 public:
  RouterWeights(const LayerPlacement& place, const ExpertsSpec& spec);

  /// The columns of the logits, with padding.
  int64_t width() const { return weights_.rows; }
  const Router& router() const { return router_; }
  void load(const Loader& loader) const;

  void forward(const Pass& pass, const Tensor& input, const Tensor& logits) const {
    pass.as(labels::routing)->matmul(input, transpose(weights_), logit_scale_, logits, Write::replace);
  }
  void backward(const Pass& pass, const Tensor& logit_gradients, const Tensor& input_gradient) const {
    pass.as(labels::routing)->matmul(logit_gradients, weights_, logit_scale_, input_gradient, Write::replace);
  }

 private:
  std::vector<const TensorSpec*> matrices_;
  std::vector<std::pair<const TensorSpec*, Tensor>> lists_;
  float logit_scale_;
  Tensor weights_;
  Router router_;
};

}  // namespace pptrain
