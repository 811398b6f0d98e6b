#include "pptrain/model/decoder_layer.hpp"

#include <set>

#include "pptrain/base/error.hpp"

namespace pptrain {

DecoderLayer::DecoderLayer(LayerPlacement& place)
    : index_(place.layer),
      policy_(place.policy),
      has_backward_(index_ >= place.model.adapter.lowest_trained_layer()),
      parallel_(place.model.spec.layer(index_).parallel),
      after_mixer_(place.save(place.tokens, place.model.spec.stream_width())) {
  const LayerSpec& spec = place.model.spec.layer(index_);
  const bool needs_input_gradient = index_ > place.model.adapter.lowest_trained_layer();
  mixer_ = std::visit([&](const auto& block) { return make_block(place, block, needs_input_gradient); }, spec.mixer);
  feed_forward_ = std::visit([&](const auto& block) { return make_block(place, block); }, spec.feed_forward);
  if (spec.output_scale.empty()) return;
  output_scale_tensor_ = &place.tensor(spec.output_scale);
  output_scales_ = place.arena.take(Purpose::weights, DType::f32, 1, place.model.spec.stream_width());
}

void DecoderLayer::load(const Loader& loader) const {
  mixer_->load(loader);
  feed_forward_->load(loader);
  if (output_scale_tensor_) loader.load_small(*output_scale_tensor_, 1, 0, output_scales_);
}

std::vector<const Linear*> DecoderLayer::linears() const {
  std::vector<const Linear*> all = mixer_->linears();
  std::ranges::copy(feed_forward_->linears(), std::back_inserter(all));
  return all;
}

LinearScratchSizes DecoderLayer::scratch_sizes() const {
  LinearScratchSizes sizes = feed_forward_->own_scratch_sizes();
  for (const Linear* linear : linears()) sizes.cover(linear->scratch_sizes());
  return sizes;
}

void DecoderLayer::check_runs_on(DeviceKind device) const {
  for (const Linear* linear : linears()) {
    if (linear->inputs() % 8 != 0)
      refuse("the model has a layer {} wide. Choose one whose widths are multiples of 8", linear->inputs());
  }
  mixer_->check_runs_on(device);
  feed_forward_->check_runs_on(device);
}

void DecoderLayer::mix(const Pass& pass, const Tensor& input) const {
  const Tensor after_mixer = pass[after_mixer_];
  if (!parallel_) return mixer_->forward(pass, input, input, feed_forward_->forward_input(pass, after_mixer));
  mixer_->forward(pass, input, input, {after_mixer});
  pass.measure(feed_forward_->forward_input(pass, input));
}

void DecoderLayer::scale_output(const Pass& pass, const MatmulInput& values) const {
  pass.as(labels::epilogue)->amplify(values.values, output_scales_, values.values);
  pass.measure(values);
}

void DecoderLayer::forward(const Pass& pass, const Tensor& input, const MatmulInput& output) const {
  const Tensor after_mixer = pass[after_mixer_];
  mix(pass, input);
  feed_forward_->forward(pass, parallel_ ? input : after_mixer, after_mixer,
                         output_scale_tensor_ ? MatmulInput{output.values} : output);
  if (output_scale_tensor_) scale_output(pass, output);
}

MatmulInput DecoderLayer::gradient_input(const Pass& pass, const Tensor& gradient) const {
  return output_scale_tensor_ ? MatmulInput{gradient} : feed_forward_->gradient_input(pass, gradient);
}

void DecoderLayer::backward(const Pass& pass, const Tensor& input, const MatmulInput& gradient) const {
  const Tensor after_mixer = pass[after_mixer_];
  if (output_scale_tensor_) scale_output(pass, feed_forward_->gradient_input(pass, gradient.values));
  if (policy_ != RecomputePolicy::keep) {
    pass.measure(forward_input(pass, input));
    mix(pass, input);
  }
  if (!parallel_) {
    feed_forward_->backward(pass, after_mixer, gradient.values, mixer_->gradient_input(pass, gradient.values));
    return mixer_->backward(pass, input, gradient.values, gradient);
  }
  // Both blocks get the output's gradient, so the mixer takes a copy. No block needs what that buffer has saved.
  const Tensor& output_gradient = after_mixer;
  pass.backend.copy(gradient.values, output_gradient);
  feed_forward_->backward(pass, input, gradient.values, {gradient.values});
  pass.measure(mixer_->gradient_input(pass, output_gradient));
  mixer_->backward(pass, input, output_gradient, gradient);
}

BlockCost DecoderLayer::cost(const CostBasis& basis) const {
  BlockCost both = mixer_->cost(basis) + feed_forward_->cost(basis);
  if (output_scale_tensor_) {
    const Costs scaling{{.label = labels::epilogue,
                         .bytes = 3 * basis.bytes(static_cast<double>(output_scales_.columns)),
                         .launches = 3}};
    both = both + BlockCost{scaling, scaling, {}};
  }
  return has_backward_ ? both : BlockCost{both.forward, {}, {}};
}

void LayerNeeds::cover(const LayerNeeds& other) {
  activation_bytes = std::max(activation_bytes, other.activation_bytes);
  scratch_bytes = std::max(scratch_bytes, other.scratch_bytes);
  matrix_bytes = std::max(matrix_bytes, other.matrix_bytes);
  linear.cover(other.linear);
}

CountedLayer count_layer(const Placement& place, int index) {
  Arena counter;
  LayerPlacement counting(place.in(counter), index, RecomputePolicy::recompute, 1, {{}, {}, Arena()});
  DecoderLayer layer(counting);
  LayerNeeds needs{counting.shared_activation_bytes(), counting.scratch_bytes(), counting.matrix_arena().used()};
  needs.linear = layer.scratch_sizes();
  return {std::move(layer), counter.used() - counting.always_saved_bytes() + needs.matrix_bytes,
          counting.always_saved_bytes(), needs};
}

LayerNeeds largest_needs(const Placement& place) {
  const std::vector<int> representatives = place.model.representatives();
  LayerNeeds largest;
  for (const int index : std::set(representatives.begin(), representatives.end()))
    largest.cover(count_layer(place, index).needs);
  return largest;
}

}  // namespace pptrain
