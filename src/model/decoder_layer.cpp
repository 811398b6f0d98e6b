#include "pptrain/model/decoder_layer.hpp"

namespace pptrain {

Activations::Activations(const Placement& place, Purpose purpose)
    : attention_input(place, purpose, Product::qkv),
      qkv(place.per_token(purpose, place.model.outputs(Product::qkv))),
      log_sums(place.arena.take(purpose, DType::f32, place.model.spec.heads.query_heads, place.tokens)),
      attended(place, purpose, Product::output),
      middle(place.per_token(purpose, place.model.spec.hidden)),
      mlp_input(place, purpose, Product::gate_up),
      gate_up(place.per_token(purpose, place.model.outputs(Product::gate_up))),
      gated(place, purpose, Product::down) {}

Activations Activations::top(int64_t rows) const {
  Activations part = *this;
  for (Tensor* tensor : {&part.qkv, &part.middle, &part.gate_up}) *tensor = tensor->top(rows);
  for (LinearInput* input : {&part.attention_input, &part.attended, &part.mlp_input, &part.gated}) {
    *input = input->top(rows);
  }
  part.log_sums = log_sums.reshaped(log_sums.rows, rows);
  return part;
}

RmsNorm take_norm(const Placement& place) {
  return {place.arena.take(Purpose::weights, DType::f32, 1, place.model.spec.hidden), place.model.spec.norm_epsilon};
}

DecoderLayer::DecoderLayer(const Placement& place, AdapterStore& store, int index)
    : index_(index),
      heads_(place.model.spec.heads),
      attention_norm_(take_norm(place)),
      mlp_norm_(take_norm(place)),
      qkv_(place, store, Product::qkv, index),
      output_(place, store, Product::output, index),
      gate_up_(place, store, Product::gate_up, index),
      down_(place, store, Product::down, index) {}

void DecoderLayer::load(const Loader& loader) const {
  loader.load(tensor_names::attention_norm(index_), attention_norm_.weight);
  loader.load(tensor_names::mlp_norm(index_), mlp_norm_.weight);
  for (const Linear* linear : {&qkv_, &output_, &gate_up_, &down_}) linear->load(loader);
}

Attention DecoderLayer::attention(const Pass& pass, const Activations& saved) const {
  const float scale = 1.0F / std::sqrt(static_cast<float>(heads_.size));
  return {heads_, scale, pass.positions, saved.qkv, saved.attended.operand, saved.log_sums};
}

void DecoderLayer::forward_to_gate(const Pass& pass, const Tensor& input, const Activations& saved) const {
  Backend& backend = pass.backend;
  backend.normalize(input, attention_norm_, saved.attention_input.operand);
  backend.rotate(qkv_.forward(pass, saved.attention_input, saved.qkv), rotation(pass), Direction::forward);
  backend.attend(attention(pass, saved));
  const Pending branch = output_.forward(pass, saved.attended, pass.view(pass.scratch.branch, input.columns));
  backend.add_normalize(input, branch, saved.middle, mlp_norm_, saved.mlp_input.operand);
  backend.gate(gate_up_.forward(pass, saved.mlp_input, saved.gate_up), saved.gated.operand);
}

void DecoderLayer::forward(const Pass& pass, const Tensor& input, const Activations& saved,
                           const Tensor& output) const {
  forward_to_gate(pass, input, saved);
  const Pending branch = down_.forward(pass, saved.gated, pass.view(pass.scratch.branch, input.columns));
  pass.backend.add(saved.middle, branch, output);
}

void DecoderLayer::recompute(const Pass& pass, const Tensor& input, const Activations& saved) const {
  forward_to_gate(pass, input, saved);
  down_.reduce(pass, saved.gated);
}

void DecoderLayer::backward(const Pass& pass, const Tensor& input, const Activations& saved,
                            const Operand& gradient) const {
  Backend& backend = pass.backend;
  const auto backward_in_place = [&](const Linear& linear, const LinearInput& saved_input, const Operand& incoming) {
    return linear.backward(pass, saved_input, incoming, saved_input.operand.values);
  };
  const Operand gate_up_gradient{saved.gate_up};
  backend.gate_backward(backward_in_place(down_, saved.gated, gradient), gate_up_gradient);
  backend.normalize_backward(saved.middle, mlp_norm_, backward_in_place(gate_up_, saved.mlp_input, gate_up_gradient),
                             gradient);

  const Operand qkv_gradient{pass.view(pass.scratch.qkv_gradient, heads_.qkv_width())};
  const Pending attended_gradient =
      output_.backward(pass, saved.attended, gradient, pass.view(pass.scratch.branch, heads_.query_width()));
  backend.attend_backward(attention(pass, saved), {attended_gradient, qkv_gradient.values,
                                                   pass.scratch.attention.reshaped(heads_.query_heads, pass.rows())});
  backend.rotate({qkv_gradient.values}, rotation(pass), Direction::backward);
  if (index_ == 0) return qkv_.add_adapter_gradients(pass, saved.attention_input, qkv_gradient);
  backend.normalize_backward(input, attention_norm_, backward_in_place(qkv_, saved.attention_input, qkv_gradient),
                             gradient);
}

}  // namespace pptrain
