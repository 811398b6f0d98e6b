#include "pptrain/model/norm.hpp"

namespace pptrain {

NormWeights::NormWeights(const Placement& place, int layer, const NormSpec& spec)
    : tensor_(&place.model.spec.tensors.at(tensor_names::of(layer, spec.name))),
      offset_(spec.weight_offset),
      norm_{place.arena.take(Purpose::weights, DType::f32, 1, tensor_->columns), spec.epsilon, spec.centered} {}

}  // namespace pptrain
