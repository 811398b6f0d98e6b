#include "pptrain/model/activations.hpp"

namespace pptrain {
namespace {

Tensor take_input(const Placement& place, Purpose purpose, Product product) {
  return place.arena.take(purpose, place.precision, place.tokens_in(product), place.model.inputs(product));
}

Tensor take_result(const Placement& place, Purpose purpose, Product product, bool needed = true) {
  return place.arena.take(purpose, place.precision, place.tokens_in(product),
                          needed ? place.model.outputs(product) : 0);
}

}  // namespace

CheapActivations::CheapActivations(const Placement& place, Purpose purpose)
    : attention_input(take_input(place, purpose, Product::qkv)),
      mlp_input(take_input(place, purpose, Product::gate_up)),
      gated(take_input(place, purpose, Product::down)) {}

Activations::Activations(const Placement& place, Purpose purpose, const CheapActivations& cheap)
    : attention_input(with_low_rank(place, purpose, Product::qkv, cheap.attention_input)),
      raw_qkv(take_result(place, purpose, Product::qkv, place.model.spec.head_norm != HeadNorm::none)),
      qkv(take_result(place, purpose, Product::qkv)),
      log_sum_exp(place.arena.take(purpose, DType::f32, place.model.spec.heads.query_heads, place.tokens)),
      attended(with_low_rank(place, purpose, Product::output, take_input(place, purpose, Product::output))),
      attention_branch(take_result(place, purpose, Product::output, place.model.spec.post_norms)),
      middle(take_result(place, purpose, Product::output)),
      mlp_input(with_low_rank(place, purpose, Product::gate_up, cheap.mlp_input)),
      gate_up(take_result(place, purpose, Product::gate_up)),
      gated(with_low_rank(place, purpose, Product::down, cheap.gated)),
      mlp_branch(take_result(place, purpose, Product::down, place.model.spec.post_norms)) {}

Activations Activations::top(int64_t rows) const {
  Activations part = *this;
  for (Tensor* tensor : {&part.raw_qkv, &part.qkv, &part.attention_branch, &part.middle}) *tensor = tensor->top(rows);
  for (LinearInput* input : {&part.attention_input, &part.attended}) *input = input->top(rows);
  part.log_sum_exp = log_sum_exp.reshaped(log_sum_exp.rows, rows);
  return part;
}

}  // namespace pptrain
