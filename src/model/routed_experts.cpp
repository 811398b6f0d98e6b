#include "routed_experts.hpp"

namespace pptrain {

RoutedExperts::RoutedExperts(LayerPlacement& place, const ExpertsSpec& spec)
    : experts_(spec.count()),
      chosen_(spec.router.chosen),
      norm_(place, place.layer, spec.norms.input),
      router_(place, spec),
      gate_up_(place, spec.gate_up, place.mlp_tokens, chosen_),
      down_(place, spec.down, place.mlp_tokens, chosen_),
      gate_{spec.activation, spec.limit > 0 ? spec.limit : INFINITY, spec.up_offset, gate_up_.bias()} {
  if (spec.router.norm) router_norm_.emplace(place, place.layer, *spec.router.norm);
  const int64_t tokens = place.mlp_tokens;
  const int64_t rows = tokens * chosen_;
  const int64_t hidden = gate_up_.inputs();
  choices_ = place.always_save(DType::i32, place.tokens, chosen_);
  logits_ = place.save(DType::f32, tokens, router_.width());
  routing_ = place.save(DType::i32, 1, Routing::size_for(tokens, chosen_, experts_));
  gate_up_values_ = place.save(rows, gate_up_.outputs());

  Arena& scratch = place.block_scratch();
  const auto take = [&](DType type, int64_t count, int64_t width) {
    return scratch.take(Purpose::scratch, type, count, width);
  };
  normalized_ = take(place.precision, tokens, hidden);
  router_input_ = take(place.precision, router_norm_ ? tokens : 0, hidden);
  gated_ = take(place.precision, rows, down_.inputs());
  results_ = take(place.precision, rows, hidden);
  weight_gradients_ = take(DType::f32, 1, rows);
  logit_gradients_ = take(place.precision, tokens, router_.width());
  scratch_.low_rank_gradient =
      take(place.precision, gate_up_.is_adapted() ? rows : 0, place.model.adapter.stored_rank());
  if (!place.int8_matmul) return;
  scratch_.codes = take(DType::i8, 1, std::max(tokens * hidden, rows * gate_up_.outputs()));
  scratch_.absmax = take(DType::f32, 1, rows);
}

void RoutedExperts::load(const Loader& loader) const {
  norm_.load(loader);
  if (router_norm_) router_norm_->load(loader);
  router_.load(loader);
  gate_up_.load(loader);
  down_.load(loader);
}

LinearScratchSizes RoutedExperts::scratch_sizes() const {
  LinearScratchSizes sizes = gate_up_.scratch_sizes();
  sizes.cover(down_.scratch_sizes());
  return sizes;
}

ExpertPass RoutedExperts::slice_of(const Pass& pass) const {
  return {pass,
          pass.backend.experts(),
          {pass.rows_in(choices_.whole(pass.slot)), routing_.whole(pass.slot), experts_},
          scratch_};
}

GatedResult RoutedExperts::with_gate(const Pass& pass, const Tensor& shared) const {
  return shared.empty() ? GatedResult{} : GatedResult{shared, pass[logits_].column_range(experts_, 1)};
}

void RoutedExperts::apply_gate(const ExpertPass& slice, const ExpertInput& gated) const {
  const ProfileScope scope(slice.pass.backend, labels::expert_gate);
  slice.operations->gate(slice.routing, gate_, gate_up_in(slice), gated);
}

void RoutedExperts::to_gated(const ExpertPass& slice, const Tensor& input, Choices choices,
                             const ExpertInput& gated) const {
  const Pass& pass = slice.pass;
  pass.as(labels::norm)->normalize(input, norm_.norm(), {normalized_in(pass)});
  if (router_norm_) pass.as(labels::norm)->normalize(input, router_norm_->norm(), {router_input_in(pass)});
  router_.forward(pass, router_input_in(pass), pass[logits_]);
  {
    const ProfileScope scope(pass.backend, labels::routing);
    slice.operations->route(router_.router(), logits_in(pass), choices, slice.routing);
  }
  gate_up_.forward(slice, gate_up_.quantized(slice, Direction::forward, normalized_in(pass)), gate_up_in(slice));
  apply_gate(slice, gated);
}

void RoutedExperts::forward(const Pass& pass, const Tensor& input, Choices choices, const Tensor& residual,
                            const Tensor& gated_shared, const Tensor& sum) const {
  const ExpertPass slice = slice_of(pass);
  const ExpertInput gated = down_.wanted(slice, Direction::forward, gated_in(slice));
  const Tensor results = results_.top(slice.routing.rows());
  to_gated(slice, input, choices, gated);
  down_.forward(slice, gated, results);
  const ProfileScope scope(pass.backend, labels::combine);
  slice.operations->combine(slice.routing, {results, down_.bias(), residual, with_gate(pass, gated_shared)}, sum);
}

void RoutedExperts::recompute(const Pass& pass, const Tensor& input) const {
  const ExpertPass slice = slice_of(pass);
  const ExpertInput gated{RowPer::choice, gated_in(slice)};
  to_gated(slice, input, Choices::keep, gated);
  down_.prepare_backward(slice, gated);
}

void RoutedExperts::restore(const Pass& pass, const Tensor& input) const {
  if (!gate_up_.is_adapted()) return;  // only the gradients of A need the matmuls' inputs
  const ExpertPass slice = slice_of(pass);
  pass.as(labels::norm)->normalize(input, norm_.norm(), {normalized_in(pass)});
  apply_gate(slice, {RowPer::choice, gated_in(slice)});
}

void RoutedExperts::through_router(const ExpertPass& slice, const Tensor& sum_gradient,
                                   const Tensor& gated_shared) const {
  const Pass& pass = slice.pass;
  const ProfileScope scope(pass.backend, labels::routing);
  const Tensor logit_gradients = logit_gradients_.top(pass.rows());
  slice.operations->route_backward(
      router_.router(), logits_in(pass), slice.routing,
      {weight_gradients_.column_range(0, slice.routing.rows()), down_.bias(), sum_gradient}, logit_gradients);
  if (!gated_shared.empty())
    slice.operations->shared_gate_backward(with_gate(pass, gated_shared), sum_gradient,
                                           logit_gradients.column_range(experts_, 1));
  router_.backward(pass, logit_gradients, router_input_in(pass));
}

void RoutedExperts::backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                             const Tensor& gated_shared, const MatmulInput& input_gradient) const {
  const ExpertPass slice = slice_of(pass);
  const Tensor gated = gated_in(slice);
  const Tensor normalized = normalized_in(pass);
  const Tensor results = results_.top(slice.routing.rows());
  down_.backward(slice, {RowPer::choice, gated}, down_.quantized(slice, Direction::backward, sum_gradient), gated);
  const ExpertInput gate_up = gate_up_.wanted(slice, Direction::backward, gate_up_in(slice));
  {
    const ProfileScope scope(pass.backend, labels::expert_gate);
    slice.operations->gate_backward(slice.routing, gate_, gated, gate_up,
                                    weight_gradients_.column_range(0, slice.routing.rows()));
  }
  gate_up_.backward(slice, {RowPer::token, normalized}, gate_up, results);
  through_router(slice, sum_gradient, gated_shared);
  {
    const ProfileScope scope(pass.backend, labels::combine);
    slice.operations->combine(slice.routing, {.rows = results, .residual = router_norm_ ? Tensor{} : normalized},
                              normalized);
  }
  if (router_norm_) {
    pass.as(labels::norm)
        ->normalize_backward(input, router_norm_->norm(), router_input_in(pass), {input_gradient.values}, Write::add);
  }
  pass.as(labels::norm)->normalize_backward(input, norm_.norm(), normalized, input_gradient, Write::add);
}

BlockCost RoutedExperts::cost(const CostBasis& basis) const {
  const auto chosen = static_cast<double>(chosen_);
  const double hidden = basis.bytes(static_cast<double>(gate_up_.inputs()));
  const double gated = chosen * basis.bytes(static_cast<double>(down_.inputs()));
  const double code_share = basis.int8_matmul ? 1 / basis.element_bytes : 0;
  const double norms = router_norm_ ? 2 : 1;
  const double logits = basis.tokens * static_cast<double>(router_.width());
  const Costs routing{{labels::routing, hidden + 2 * logits * sizeof(float),
                       2 * logits * static_cast<double>(gate_up_.inputs()), Arithmetic::matmul, 3}};
  const Costs quantize = basis.int8_matmul ? Costs{{labels::quantize_input, (1 + code_share) * hidden}} : Costs{};
  const Costs normalize{{.label = labels::norm, .bytes = 2 * norms * hidden, .launches = norms}};
  const Costs gate{{labels::expert_gate, (3 + code_share) * gated}};
  const Costs combine{{labels::combine, (chosen + 2) * hidden}};
  const Costs to_gate_up = routing + quantize + gate_up_.cost(basis, Direction::forward);
  const bool restores = gate_up_.is_adapted();
  return {
      .forward = normalize + to_gate_up + gate + down_.cost(basis, Direction::forward) + combine,
      .backward = (restores ? normalize + gate : Costs{}) + quantize + down_.cost(basis, Direction::backward) +
                  Costs{{labels::expert_gate, (5 + 2 * code_share) * gated}} +
                  gate_up_.cost(basis, Direction::backward) + routing + combine +
                  Costs{{.label = labels::norm, .bytes = 4 * norms * hidden, .launches = norms}},
      .recompute = (restores ? Costs{} : normalize + gate) + to_gate_up + down_.lora_cost(basis, Direction::forward)};
}

}  // namespace pptrain
