#include "router_weights.hpp"

namespace pptrain {

RouterWeights::RouterWeights(const LayerPlacement& place, const ExpertsSpec& spec)
    : matrices_{&place.tensor(spec.router.name)}, logit_scale_(spec.router.logit_scale) {
  const RouterSpec& form = spec.router;
  const bool has_shared_gate = spec.shared && !spec.shared->gate.empty();
  if (has_shared_gate) {
    expect(!form.norm && !spec.shared->norms && logit_scale_ == 1,
           "a shared expert's gate to read what the router reads");
    matrices_.push_back(&place.tensor(spec.shared->gate));
  }
  weights_ = place.arena.take(Purpose::weights, place.precision, round_up(spec.count() + (has_shared_gate ? 1 : 0), 8),
                              place.model.spec.hidden);
  const auto take_list = [&](const std::string& name, const char* ending) {
    if (name.empty()) return Tensor{};
    return lists_
        .emplace_back(&place.tensor(name, ending), place.arena.take(Purpose::weights, DType::f32, 1, spec.count()))
        .second;
  };
  router_ = {form.sigmoid_scores,
             form.normalizes,
             form.output_scale,
             take_list(form.has_bias ? form.name : "", "bias"),
             take_list(form.choice_bias, "weight"),
             take_list(form.expert_scales, "weight")};
}

void RouterWeights::load(const Loader& loader) const {
  loader.backend.zero(weights_);
  int64_t first = 0;
  for (const TensorSpec* matrix : matrices_) {
    loader.load(*matrix, weights_.row_range(first, matrix->rows));
    first += matrix->rows;
  }
  for (const auto& [tensor, list] : lists_) loader.load_small(*tensor, 1, 0, list);
}

}  // namespace pptrain
