#include "pptrain/model/decoder_layer.hpp"

namespace pptrain {
namespace {

Operand take_input(const Placement& place, Purpose purpose, Product product) {
  return {place.arena.take(purpose, place.precision, place.tokens_in(product), place.model.inputs(product))};
}

Pending backward_in_place(const Linear& linear, const Pass& pass, const LinearInput& input, const Operand& incoming) {
  return linear.backward(pass, input, incoming, input.operand.values);
}

}  // namespace

CheapActivations::CheapActivations(const Placement& place, Purpose purpose)
    : attention_input(take_input(place, purpose, Product::qkv)),
      mlp_input(take_input(place, purpose, Product::gate_up)),
      gated(take_input(place, purpose, Product::down)) {}

Activations::Activations(const Placement& place, Purpose purpose, const CheapActivations& cheap)
    : attention_input(with_low_rank(place, purpose, Product::qkv, cheap.attention_input)),
      qkv(place.per_token(purpose, place.model.outputs(Product::qkv))),
      log_sums(place.arena.take(purpose, DType::f32, place.model.spec.heads.query_heads, place.tokens)),
      attended(with_low_rank(place, purpose, Product::output, take_input(place, purpose, Product::output))),
      middle(place.per_token(purpose, place.model.spec.hidden)),
      mlp_input(with_low_rank(place, purpose, Product::gate_up, cheap.mlp_input)),
      gate_up(place.arena.take(purpose, place.precision, place.mlp_tokens, place.model.outputs(Product::gate_up))),
      gated(with_low_rank(place, purpose, Product::down, cheap.gated)) {}

Activations Activations::top(int64_t rows) const {
  Activations part = *this;
  for (Tensor* tensor : {&part.qkv, &part.middle}) *tensor = tensor->top(rows);
  for (LinearInput* input : {&part.attention_input, &part.attended}) *input = input->top(rows);
  part.log_sums = log_sums.reshaped(log_sums.rows, rows);
  return part;
}

/// As many tokens as the MLP's buffers hold. Tokens do not meet there, so a long sequence can pass in slices.
struct DecoderLayer::MlpSlice {
  int64_t first;
  Pass pass;
  Tensor middle;
  LinearInput input;
  Tensor gate_up;
  LinearInput gated;

  Tensor of(const Tensor& all) const { return all.row_range(first, pass.rows()); }
};

std::vector<DecoderLayer::MlpSlice> DecoderLayer::mlp_slices(const Pass& pass, const Activations& saved) {
  std::vector<MlpSlice> slices;
  for (int64_t first = 0; first < pass.rows(); first += saved.gate_up.rows) {
    const int64_t count = std::min(saved.gate_up.rows, pass.rows() - first);
    const Pass part{pass.backend, pass.scratch, pass.positions.column_range(first, count),
                    pass.token_keys.column_range(first, count), pass.training};
    slices.push_back({first, part, saved.middle.row_range(first, count), saved.mlp_input.top(count),
                      saved.gate_up.top(count), saved.gated.top(count)});
  }
  return slices;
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

Pending DecoderLayer::attention_forward(const Pass& pass, const Tensor& input, const Activations& saved) const {
  Backend& backend = pass.backend;
  backend.normalize(input, attention_norm_, saved.attention_input.operand);
  backend.rotate(qkv_.forward(pass, saved.attention_input, saved.qkv), rotation(pass), Direction::forward);
  backend.attend(attention(pass, saved));
  return output_.forward(pass, saved.attended, pass.view(pass.scratch.branch, input.columns));
}

void DecoderLayer::attention_backward(const Pass& pass, const Tensor& input, const Activations& saved,
                                      const Operand& gradient) const {
  Backend& backend = pass.backend;
  const Operand qkv_gradient{pass.view(pass.scratch.qkv_gradient, heads_.qkv_width())};
  const Pending attended_gradient =
      output_.backward(pass, saved.attended, gradient, pass.view(pass.scratch.branch, heads_.query_width()));
  backend.attend_backward(attention(pass, saved), {attended_gradient, qkv_gradient.values,
                                                   pass.scratch.attention.reshaped(heads_.query_heads, pass.rows())});
  backend.rotate({qkv_gradient.values}, rotation(pass), Direction::backward);
  if (index_ == 0) return qkv_.add_adapter_gradients(pass, saved.attention_input, qkv_gradient);
  backend.normalize_backward(input, attention_norm_, backward_in_place(qkv_, pass, saved.attention_input, qkv_gradient),
                             gradient);
}

void DecoderLayer::mlp_to_gate(const MlpSlice& slice, const Tensor& input, const Pending& attention_branch) const {
  Backend& backend = slice.pass.backend;
  backend.add_normalize(slice.of(input), {slice.of(attention_branch.sum)}, slice.middle, mlp_norm_,
                        slice.input.operand);
  backend.gate(gate_up_.forward(slice.pass, slice.input, slice.gate_up), slice.gated.operand);
}

void DecoderLayer::mlp_backward(const MlpSlice& slice, const Operand& gradient) const {
  const Pass& pass = slice.pass;
  const Operand gate_up_gradient{slice.gate_up};
  pass.backend.gate_backward(backward_in_place(down_, pass, slice.gated, gradient), gate_up_gradient);
  pass.backend.normalize_backward(slice.middle, mlp_norm_,
                                  backward_in_place(gate_up_, pass, slice.input, gate_up_gradient), gradient);
}

void DecoderLayer::forward(const Pass& pass, const Tensor& input, const Activations& saved,
                           const Tensor& output) const {
  const Pending branch = attention_forward(pass, input, saved);
  for (const MlpSlice& slice : mlp_slices(pass, saved)) {
    mlp_to_gate(slice, input, branch);
    pass.backend.add(slice.middle, down_.forward(slice.pass, slice.gated, slice.of(branch.sum)), slice.of(output));
  }
}

void DecoderLayer::backward(const Pass& pass, const Tensor& input, const Activations& saved, Retention retention,
                            const Operand& gradient) const {
  const bool recomputes = retention >= Retention::recompute;
  const Pending branch = recomputes ? attention_forward(pass, input, saved) : Pending{};
  for (const MlpSlice& slice : mlp_slices(pass, saved)) {
    if (recomputes) {
      mlp_to_gate(slice, input, branch);
      down_.reduce(slice.pass, slice.gated);  // the last product's result is not needed
    } else if (retention == Retention::cheap) {
      pass.backend.normalize(input, attention_norm_, saved.attention_input.operand);
      pass.backend.normalize(slice.middle, mlp_norm_, slice.input.operand);
      pass.backend.gate({slice.gate_up}, slice.gated.operand);
    }
    mlp_backward(slice, {slice.of(gradient.values)});
  }
  attention_backward(pass, input, saved, gradient);
}

}  // namespace pptrain
