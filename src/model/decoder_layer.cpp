#include "pptrain/model/decoder_layer.hpp"

#include <utility>

namespace pptrain {
namespace {

Norm take_head_norm(const Placement& place) {
  const ModelSpec& spec = place.model.spec;
  const int normalized = spec.head_norm == HeadNorm::none ? 0 : spec.heads.query_heads + spec.heads.key_heads;
  return {place.arena.take(Purpose::weights, DType::f32, normalized, spec.heads.size), spec.norm_epsilon,
          spec.centered_norms, normalized + spec.heads.key_heads};
}

/// sum = residual + post_norm(linear(input)). `kept` gets what the norm's backward pass needs.
void add_branch(const Pass& pass, const Linear& linear, const LinearInput& input, const Norm& post_norm,
                const Tensor& kept, const Tensor& residual, const Tensor& sum) {
  const Tensor branch = pass.view(pass.scratch.branch, sum.columns);
  if (kept.empty()) return pass.backend.add(residual, linear.forward(pass, input, branch), sum);
  pass.backend.apply_epilogue(linear.forward(pass, input, kept));
  pass.backend.normalize(kept, post_norm, {branch});
  pass.backend.add(residual, {branch}, sum);
}

/// The gradient of that linear layer's result. Without a norm it is the sum's, which must be encoded already.
Tensor branch_gradient(const Pass& pass, const Linear& linear, const Norm& post_norm, const Tensor& kept,
                       const Tensor& sum_gradient) {
  if (kept.empty()) return sum_gradient;
  pass.backend.normalize_backward(kept, post_norm, sum_gradient, linear.quantized(pass, Direction::backward, kept),
                                  Write::replace);
  return kept;
}

/// Through a linear layer and the norm before it, into the residual's gradient.
void backward_to_residual(const Pass& pass, const Linear& linear, const LinearInput& input, const Tensor& incoming,
                          const Norm& norm, const Tensor& residual, const QuantizedInput& gradient) {
  pass.backend.apply_epilogue(linear.backward(pass, input, incoming, input.values));
  pass.backend.normalize_backward(residual, norm, input.values, gradient, Write::add);
}

}  // namespace

/// As many tokens as the MLP's buffers hold. Tokens do not meet there, so a long sequence can pass in slices.
struct DecoderLayer::MlpSlice {
  Pass pass;
  Tensor source;  ///< of its norm
  LinearInput input;
  Tensor gate_up;
  LinearInput gated;
  Tensor branch;

  Tensor of(const Tensor& all) const { return all.row_range(pass.first_row, pass.rows()); }
};

std::vector<DecoderLayer::MlpSlice> DecoderLayer::mlp_slices(const Pass& pass, const Tensor& input,
                                                             const Activations& saved) const {
  std::vector<MlpSlice> slices;
  for (int64_t first = 0; first < pass.rows(); first += saved.gate_up.rows) {
    const int64_t count = std::min(saved.gate_up.rows, pass.rows() - first);
    slices.push_back({pass.part(first, count), (spec_->parallel_block ? input : saved.middle).row_range(first, count),
                      saved.mlp_input.top(count), saved.gate_up.top(count), saved.gated.top(count),
                      saved.mlp_branch.top(count)});
  }
  return slices;
}

Norm take_norm(const Placement& place, bool present) {
  const ModelSpec& spec = place.model.spec;
  return {place.arena.take(Purpose::weights, DType::f32, present ? 1 : 0, spec.hidden), spec.norm_epsilon,
          spec.centered_norms};
}

DecoderLayer::DecoderLayer(const Placement& place, AdapterStore& store, int index)
    : spec_(&place.model.spec),
      index_(index),
      needs_input_gradient_(index > place.model.adapter.first_layer),
      cache_(place.arena.take(Purpose::activations, place.precision, place.cache_tokens, 2 * spec_->heads.key_width())),
      attention_norm_(take_norm(place)),
      mlp_norm_(take_norm(place)),
      attention_post_norm_(take_norm(place, spec_->post_norms)),
      mlp_post_norm_(take_norm(place, spec_->post_norms)),
      head_norm_(take_head_norm(place)),
      qkv_(place, store, Product::qkv, index),
      output_(place, store, Product::output, index),
      gate_up_(place, store, Product::gate_up, index),
      down_(place, store, Product::down, index) {}

void DecoderLayer::load(const Loader& loader) const {
  const auto load_norm = [&](LayerNorm which, const Tensor& weight) {
    if (!weight.empty()) loader.load_norm(tensor_names::norm(*spec_, index_, which), *spec_, weight);
  };
  load_norm(LayerNorm::before_attention, attention_norm_.weight);
  load_norm(LayerNorm::after_attention, attention_post_norm_.weight);
  load_norm(LayerNorm::before_mlp, mlp_norm_.weight);
  load_norm(LayerNorm::after_mlp, mlp_post_norm_.weight);
  if (spec_->head_norm != HeadNorm::none) {
    load_norm(LayerNorm::queries, head_norm_.weight.top(spec_->heads.query_heads));
    load_norm(LayerNorm::keys, head_norm_.weight.row_range(spec_->heads.query_heads, spec_->heads.key_heads));
  }
  for (const Linear* linear : linears()) linear->load(loader);
}

Attention DecoderLayer::attention(const Pass& pass, const Activations& saved) const {
  return {spec_->heads,
          static_cast<float>(spec_->attention_scale.value_or(1 / std::sqrt(spec_->heads.size))),
          pass.positions,
          saved.qkv,
          saved.attended.values,
          saved.log_sum_exp,
          spec_->has_window(index_) ? spec_->window : no_window,
          spec_->attention_cap};
}

Rope DecoderLayer::rope(const Pass& pass) const {
  if (spec_->window_rope && spec_->has_window(index_))
    return {spec_->heads, pass.positions, pass.scratch.window_rope_table};
  return {spec_->heads, pass.rope_rows, pass.scratch.rope_table, spec_->rope.interleaved};
}

void DecoderLayer::attend(const Pass& pass, const Activations& saved) const {
  if (pass.cached_rows == 0) return pass.backend.attend(attention(pass, saved));
  const Attention fresh = attention(pass.part(0, pass.cached_rows), saved.top(pass.cached_rows));
  pass.backend.scatter_rows(fresh.qkv.column_range(spec_->heads.query_width(), cache_.columns), fresh.positions,
                            cache_);
  pass.backend.attend_cached(fresh, cache_);
}

void DecoderLayer::attention_forward(const Pass& pass, const Tensor& input, const Activations& saved) const {
  Backend& backend = pass.backend;
  backend.normalize(input, attention_norm_, qkv_.quantized(pass, Direction::forward, saved.attention_input.values));
  Epilogue qkv = qkv_.forward(pass, saved.attention_input, saved.raw_qkv.empty() ? saved.qkv : saved.raw_qkv);
  if (!saved.raw_qkv.empty()) {
    backend.apply_epilogue(std::exchange(qkv, {saved.qkv}));
    backend.normalize(by_head(saved.raw_qkv), head_norm_, {by_head(saved.qkv)});
  }
  backend.apply_rope(qkv, rope(pass), Direction::forward);
  attend(pass, saved);
  backend.quantize_input(output_.quantized(pass, Direction::forward, saved.attended.values));
  add_branch(pass, output_, saved.attended, attention_post_norm_, saved.attention_branch, input, saved.middle);
}

/// Leaves the gradient of the qkv product in scratch.
void DecoderLayer::attention_backward(const Pass& pass, const Activations& saved, const Tensor& gradient) const {
  Backend& backend = pass.backend;
  const HeadShape& heads = spec_->heads;
  const Tensor incoming = branch_gradient(pass, output_, attention_post_norm_, saved.attention_branch, gradient);
  const AttentionGradients gradients{pass.view(pass.scratch.branch, heads.query_width()),
                                     pass.view(pass.scratch.qkv_gradient, heads.qkv_width()),
                                     pass.scratch.attention.reshaped(heads.query_heads, pass.rows())};
  backend.apply_epilogue(output_.backward(pass, saved.attended, incoming, gradients.output));
  backend.attend_backward(attention(pass, saved), gradients);
  backend.apply_rope({gradients.qkv}, rope(pass), Direction::backward);
  if (saved.raw_qkv.empty()) return;
  backend.normalize_backward(by_head(saved.raw_qkv), head_norm_, by_head(gradients.qkv), {by_head(gradients.qkv)},
                             Write::replace);
}

void DecoderLayer::qkv_backward(const Pass& pass, const Tensor& input, const Activations& saved,
                                const QuantizedInput& gradient) const {
  const Tensor incoming = pass.view(pass.scratch.qkv_gradient, spec_->heads.qkv_width());
  if (!needs_input_gradient_) return qkv_.add_adapter_gradients(pass, saved.attention_input, incoming);
  pass.backend.quantize_input(qkv_.quantized(pass, Direction::backward, incoming));
  backward_to_residual(pass, qkv_, saved.attention_input, incoming, attention_norm_, input, gradient);
}

void DecoderLayer::mlp_to_gate(const MlpSlice& slice, bool for_backward, const QuantizedInput& gated) const {
  const Pass& pass = slice.pass;
  pass.backend.normalize(slice.source, mlp_norm_, gate_up_.quantized(pass, Direction::forward, slice.input.values));
  pass.backend.gate(gate_up_.forward(pass, slice.input, slice.gate_up), spec_->activation, for_backward, gated);
}

void DecoderLayer::mlp_again(const MlpSlice& slice, RecomputePolicy recompute) const {
  const Pass& pass = slice.pass;
  if (recompute == RecomputePolicy::keep) return;
  if (recompute == RecomputePolicy::cheap) {
    pass.backend.normalize(slice.source, mlp_norm_, {slice.input.values});
    pass.backend.gate({slice.gate_up}, spec_->activation, true, {slice.gated.values});
  } else if (slice.branch.empty()) {
    mlp_to_gate(slice, true, {slice.gated.values});
    down_.prepare_backward(pass, slice.gated);  // only a norm after it would need the last product's result
  } else {
    mlp_to_gate(slice, true, down_.quantized(pass, Direction::forward, slice.gated.values));
    pass.backend.apply_epilogue(down_.forward(pass, slice.gated, slice.branch));
  }
}

void DecoderLayer::mlp_backward(const MlpSlice& slice, const Tensor& gradient) const {
  const Pass& pass = slice.pass;
  const Tensor incoming = branch_gradient(pass, down_, mlp_post_norm_, slice.branch, gradient);
  pass.backend.gate_backward(down_.backward(pass, slice.gated, incoming, slice.gated.values), spec_->activation,
                             gate_up_.quantized(pass, Direction::backward, slice.gate_up));
  const bool output_is_next = !spec_->parallel_block && !spec_->post_norms;
  backward_to_residual(
      pass, gate_up_, slice.input, slice.gate_up, mlp_norm_, slice.source,
      output_is_next ? output_.quantized(pass, Direction::backward, gradient) : QuantizedInput{gradient});
}

void DecoderLayer::forward(const Pass& pass, const Tensor& input, const Activations& saved, RecomputePolicy recompute,
                           const Tensor& output) const {
  attention_forward(pass, input, saved);
  for (const MlpSlice& slice : mlp_slices(pass, input, saved)) {
    mlp_to_gate(slice, pass.kind.training && recompute < RecomputePolicy::recompute,
                down_.quantized(slice.pass, Direction::forward, slice.gated.values));
    add_branch(slice.pass, down_, slice.gated, mlp_post_norm_, slice.branch, slice.of(saved.middle), slice.of(output));
  }
}

QuantizedInput DecoderLayer::gradient_operand(const Pass& pass, const Tensor& gradient) const {
  return spec_->post_norms ? QuantizedInput{gradient} : down_.quantized(pass, Direction::backward, gradient);
}

void DecoderLayer::backward(const Pass& pass, const Tensor& input, const Activations& saved, RecomputePolicy recompute,
                            const QuantizedInput& gradient) const {
  if (recompute >= RecomputePolicy::recompute) attention_forward(pass, input, saved);
  if (recompute == RecomputePolicy::cheap)
    pass.backend.normalize(input, attention_norm_, {saved.attention_input.values});
  // A parallel block's two branches get the same gradient, so attention must read it before the MLP adds to it.
  if (spec_->parallel_block) {
    pass.backend.quantize_input(output_.quantized(pass, Direction::backward, gradient.values));
    attention_backward(pass, saved, gradient.values);
  }
  for (const MlpSlice& slice : mlp_slices(pass, input, saved)) {
    mlp_again(slice, recompute);
    mlp_backward(slice, slice.of(gradient.values));
  }
  if (!spec_->parallel_block) attention_backward(pass, saved, gradient.values);
  qkv_backward(pass, input, saved, gradient);
}

}  // namespace pptrain
