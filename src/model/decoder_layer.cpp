#include "pptrain/model/decoder_layer.hpp"

#include <set>

#include "pptrain/base/error.hpp"

namespace pptrain {

DecoderLayer::DecoderLayer(LayerPlacement& place)
    : index_(place.layer),
      policy_(place.policy),
      has_backward_(index_ >= place.model.adapter.first_layer),
      parallel_(place.model.spec.layer(index_).parallel),
      after_mixer_(place.save(Recomputation::costly, place.tokens, place.model.spec.stream_width())) {
  const LayerSpec& spec = place.model.spec.layer(index_);
  const bool needs_input_gradient = index_ > place.model.adapter.first_layer;
  mixer_ = std::visit([&](const auto& block) { return make_block(place, block, needs_input_gradient); }, spec.mixer);
  feed_forward_ = std::visit([&](const auto& block) { return make_block(place, block); }, spec.feed_forward);
}

void DecoderLayer::load(const Loader& loader) const {
  mixer_->load(loader);
  feed_forward_->load(loader);
}

std::vector<const Linear*> DecoderLayer::linears() const {
  std::vector<const Linear*> all = mixer_->linears();
  std::ranges::copy(feed_forward_->linears(), std::back_inserter(all));
  return all;
}

void DecoderLayer::check_runs_on(DeviceKind device) const {
  for (const Linear* linear : linears()) {
    if (linear->inputs() % 8 != 0)
      refuse("the model has a layer {} wide. Choose one whose widths are multiples of 8", linear->inputs());
  }
  mixer_->check_runs_on(device);
  feed_forward_->check_runs_on(device);
}

void DecoderLayer::forward(const Pass& pass, const Tensor& input, const Tensor& output) const {
  const Tensor after_mixer = pass[after_mixer_];
  mixer_->forward(pass, input, input, after_mixer);
  feed_forward_->forward(pass, parallel_ ? input : after_mixer, after_mixer, output);
}

QuantizedInput DecoderLayer::gradient_input(const Pass& pass, const Tensor& gradient) const {
  return feed_forward_->gradient_input(pass, gradient);
}

void DecoderLayer::backward(const Pass& pass, const Tensor& input, const QuantizedInput& gradient) const {
  const Tensor after_mixer = pass[after_mixer_];
  if (policy_ >= RecomputePolicy::recompute) mixer_->forward(pass, input, input, after_mixer);
  if (!parallel_) {
    feed_forward_->backward(pass, after_mixer, gradient.values, mixer_->gradient_input(pass, gradient.values));
    return mixer_->backward(pass, input, gradient.values, gradient);
  }
  // Both blocks get the output's gradient, so the mixer takes a copy. No block needs what that buffer has saved.
  const Tensor& output_gradient = after_mixer;
  pass.backend.copy(gradient.values, output_gradient);
  feed_forward_->backward(pass, input, gradient.values, {gradient.values});
  pass.as(labels::quantize_input)->quantize_input(mixer_->gradient_input(pass, output_gradient));
  mixer_->backward(pass, input, output_gradient, gradient);
}

BlockCost DecoderLayer::cost(const CostBasis& basis) const {
  const BlockCost both = mixer_->cost(basis) + feed_forward_->cost(basis);
  return has_backward_ ? both : BlockCost{both.forward, {}, {}, {}};
}

void LayerNeeds::cover(const LayerNeeds& other) {
  cheap_bytes = std::max(cheap_bytes, other.cheap_bytes);
  costly_bytes = std::max(costly_bytes, other.costly_bytes);
  scratch_bytes = std::max(scratch_bytes, other.scratch_bytes);
  linear.cover(other.linear);
}

CountedLayer count_layer(const Placement& place, int index) {
  Arena counter;
  LayerPlacement counting(place.in(counter), index, RecomputePolicy::recompute, 1, {});
  DecoderLayer layer(counting);
  LayerNeeds needs{counting.shared_bytes(Recomputation::cheap), counting.shared_bytes(Recomputation::costly),
                   counting.scratch_bytes()};
  for (const Linear* linear : layer.linears()) needs.linear.cover(linear->scratch_sizes());
  return {std::move(layer), counter.used(), needs};
}

LayerNeeds largest_needs(const Placement& place) {
  const std::vector<int> representatives = place.model.representatives();
  LayerNeeds largest;
  for (const int index : std::set(representatives.begin(), representatives.end()))
    largest.cover(count_layer(place, index).needs);
  return largest;
}

}  // namespace pptrain
