#include "branch.hpp"

namespace pptrain {

BranchStart::BranchStart(LayerPlacement& place, const NormSpec& norm, const LinearSpec& linear, int64_t rows)
    : norm_(place, place.layer, norm),
      linear_(place, linear, LinearRole::within_block, rows),
      normalized_(place.save(Recomputation::cheap, rows, linear.inputs)) {}

void BranchStart::load(const Loader& loader) const {
  norm_.load(loader);
  linear_.load(loader);
}

Epilogue BranchStart::forward(const Pass& pass, const Tensor& input, const Tensor& result) const {
  pass.as(labels::norm)->normalize(input, norm_.norm(), linear_.quantized(pass, Direction::forward, pass[normalized_]));
  return linear_.forward(pass, pass[normalized_], result);
}

void BranchStart::normalize_again(const Pass& pass, const Tensor& input) const {
  pass.as(labels::norm)->normalize(input, norm_.norm(), {pass[normalized_]});
}

void BranchStart::add_adapter_gradients(const Pass& pass, const Tensor& result_gradient) const {
  linear_.add_adapter_gradients(pass, pass[normalized_], result_gradient);
}

void BranchStart::backward(const Pass& pass, const Tensor& input, const Tensor& result_gradient,
                           const QuantizedInput& input_gradient) const {
  const Tensor normalized = pass[normalized_];  // its gradient replaces it
  pass.as(labels::epilogue)->apply_epilogue(linear_.backward(pass, normalized, result_gradient, normalized));
  pass.as(labels::norm)->normalize_backward(input, norm_.norm(), normalized, input_gradient, Write::add);
}

BlockCost BranchStart::cost(const CostBasis& basis) const {
  const double hidden = basis.bytes(static_cast<double>(linear_.inputs()));
  const double codes = linear_.code_bytes(basis, Direction::forward);
  const Costs forward = Costs{{labels::norm, 2 * hidden + codes}} + linear_.cost(basis, Direction::forward);
  return {.forward = forward,
          .backward = linear_.cost(basis, Direction::backward) +
                      Costs{{labels::epilogue, linear_.result_bytes(basis, Direction::backward) + hidden},
                            {labels::norm, 4 * hidden + codes}},
          .recompute_cheap = {{labels::norm, 2 * hidden}},
          .recompute_all = forward};
}

BranchEnd::BranchEnd(LayerPlacement& place, const LinearSpec& linear, const std::optional<NormSpec>& norm, int64_t rows)
    : linear_(place, linear, LinearRole::ends_block, rows) {
  if (!norm) return;
  norm_.emplace(place, place.layer, *norm);
  before_norm_ = place.save(Recomputation::costly, rows, linear.outputs());
}

void BranchEnd::load(const Loader& loader) const {
  linear_.load(loader);
  if (norm_) norm_->load(loader);
}

void BranchEnd::forward(const Pass& pass, const Tensor& input, const Tensor& scratch, const Tensor& residual,
                        const Tensor& sum) const {
  const Tensor branch = pass.view(scratch, sum.columns);
  if (!norm_) return pass.as(labels::epilogue)->add(residual, linear_.forward(pass, input, branch), sum);
  recompute(pass, input);
  pass.as(labels::norm)->normalize(pass[before_norm_], norm_->norm(), {branch});
  pass.as(labels::epilogue)->add(residual, {branch}, sum);
}

QuantizedInput BranchEnd::recompute_input(const Pass& pass, const Tensor& input) const {
  return norm_ ? linear_.quantized(pass, Direction::forward, input) : QuantizedInput{input};
}

void BranchEnd::recompute(const Pass& pass, const Tensor& input) const {
  if (!norm_) return linear_.prepare_backward(pass, input);
  pass.as(labels::epilogue)->apply_epilogue(linear_.forward(pass, input, pass[before_norm_]));
}

QuantizedInput BranchEnd::gradient_input(const Pass& pass, const Tensor& sum_gradient) const {
  return norm_ ? QuantizedInput{sum_gradient} : linear_.quantized(pass, Direction::backward, sum_gradient);
}

Epilogue BranchEnd::backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                             const Tensor& input_gradient) const {
  if (!norm_) return linear_.backward(pass, input, sum_gradient, input_gradient);
  const Tensor before_norm = pass[before_norm_];  // its gradient replaces it
  pass.as(labels::norm)
      ->normalize_backward(before_norm, norm_->norm(), sum_gradient,
                           linear_.quantized(pass, Direction::backward, before_norm), Write::replace);
  return linear_.backward(pass, input, before_norm, input_gradient);
}

BlockCost BranchEnd::cost(const CostBasis& basis) const {
  const double hidden = basis.bytes(static_cast<double>(linear_.outputs()));
  const double result = linear_.result_bytes(basis, Direction::forward);
  const Costs matmul = linear_.cost(basis, Direction::forward);
  if (!norm_) {
    return {.forward = matmul + Costs{{labels::epilogue, result + 2 * hidden}},
            .backward = linear_.cost(basis, Direction::backward),
            .recompute_cheap = {},
            .recompute_all = linear_.lora_cost(basis, Direction::forward)};
  }
  const Costs to_norm = matmul + Costs{{labels::epilogue, result + hidden}};
  return {.forward = to_norm + Costs{{labels::norm, 2 * hidden}, {labels::epilogue, 3 * hidden}},
          .backward = Costs{{labels::norm, 3 * hidden}} + linear_.cost(basis, Direction::backward),
          .recompute_cheap = {},
          .recompute_all = to_norm};
}

}  // namespace pptrain
