#include "branch.hpp"

namespace pptrain {

BranchStart::BranchStart(LayerPlacement& place, const NormSpec& norm, const LinearSpec& linear, int64_t rows,
                         NormReaders readers)
    : norm_(place, place.layer, norm),
      linear_(place, linear, LinearRole::starts_block, rows),
      has_bias_(linear.has_bias) {
  if (readers == NormReaders::one && place.int8_matmul &&
      can_fold(norm_.norm(), place.precision, linear_.rank_groups()))
    inverse_rms_ = place.save(DType::f32, 1, rows);
}

void BranchStart::load(const Loader& loader) const {
  norm_.load(loader);
  linear_.load(loader);
}

MatmulInput BranchStart::forward_input(const Pass& pass, const Tensor& input) const {
  if (!folds(pass)) return {input};
  return {input, linear_.wanted(pass, Direction::forward, input).absmax, norm_.norm(),
          pass.scratch.residual_inverse_rms.column_range(pass.first_row, input.rows)};
}

Epilogue BranchStart::forward(const Pass& pass, const Tensor& input, const Tensor& result) const {
  if (folds(pass)) return linear_.forward(pass, forward_input(pass, input), result, inverse_rms_in(pass));
  const MatmulInput normalized = linear_.wanted(pass, Direction::forward, normalized_in(pass));
  pass.as(labels::norm)->normalize(input, norm_.norm(), normalized);
  return linear_.forward(pass, normalized, result);
}

MatmulInput BranchStart::gradient_input(const Pass& pass, const Tensor& gradient, const Tensor& result) const {
  MatmulInput wanted = linear_.wanted(pass, Direction::backward, gradient);
  // A bias would enter the dots.
  if (!folds(pass) || wanted.absmax.empty() || has_bias_ || result.empty()) return wanted;
  wanted.dots = pass.scratch.dots.column_range(0, gradient.rows);
  wanted.forward_result = result;
  return wanted;
}

Tensor BranchStart::normalize_again(const Pass& pass, const Tensor& input) const {
  if (linear_.is_adapted()) pass.as(labels::norm)->normalize(input, norm_.norm(), {normalized_in(pass)});
  return normalized_in(pass);
}

void BranchStart::add_adapter_gradients(const Pass& pass, const Tensor& input, const Tensor& result_gradient) const {
  linear_.add_adapter_gradients(pass, normalize_again(pass, input), result_gradient);
}

void BranchStart::backward(const Pass& pass, const Tensor& input, const MatmulInput& result_gradient,
                           const MatmulInput& input_gradient, const OtherReader& other) const {
  const Tensor gradient = normalized_in(pass);
  if (!result_gradient.dots.empty()) {
    const Epilogue epilogue = linear_.backward(pass, {}, result_gradient.values, gradient);
    return pass.as(labels::norm)
        ->folded_norm_backward({input, {}, norm_.norm(), inverse_rms_in(pass), result_gradient.dots}, epilogue,
                               input_gradient);
  }
  const Epilogue epilogue = linear_.backward(pass, normalize_again(pass, input), result_gradient.values, gradient);
  pass.as(labels::epilogue)->apply_epilogue(epilogue);
  if (!other.gradient.empty())
    pass.as(labels::frozen_matmul)->matmul(other.gradient, other.weights, 1, gradient, Write::add);
  pass.as(labels::norm)->normalize_backward(input, norm_.norm(), gradient, input_gradient, Write::add);
}

BlockCost BranchStart::cost(const CostBasis& basis) const {
  const double hidden = basis.bytes(static_cast<double>(linear_.inputs()));
  const double result = linear_.result_bytes(basis, Direction::backward);
  const bool folded = basis.int8_matmul && !inverse_rms_.empty();
  const Costs normalize{{labels::norm, 2 * hidden}};
  const Costs forward = (folded ? Costs{} : normalize) + linear_.cost(basis, Direction::forward);
  const Costs through_norm = folded && !has_bias_
                                 ? Costs{{.label = labels::norm, .bytes = result + 3 * hidden, .launches = 2}}
                                 : normalize + Costs{{labels::epilogue, result + hidden}, {labels::norm, 4 * hidden}};
  return {
      .forward = forward, .backward = linear_.cost(basis, Direction::backward) + through_norm, .recompute = forward};
}

BranchEnd::BranchEnd(LayerPlacement& place, const LinearSpec& linear, const std::optional<NormSpec>& norm, int64_t rows)
    : linear_(place, linear, LinearRole::ends_block, rows) {
  if (!norm) return;
  norm_.emplace(place, place.layer, *norm);
  before_norm_ = place.save(rows, linear.outputs());
}

void BranchEnd::load(const Loader& loader) const {
  linear_.load(loader);
  if (norm_) norm_->load(loader);
}

void BranchEnd::forward(const Pass& pass, const MatmulInput& input, const Tensor& scratch, const Tensor& residual,
                        const MatmulInput& sum) const {
  const Tensor branch = pass.view(scratch, residual.columns);
  if (!norm_) return pass.as(labels::epilogue)->add(residual, linear_.forward(pass, input, branch), sum);
  recompute(pass, input);
  pass.as(labels::norm)->normalize(pass[before_norm_], norm_->norm(), {branch});
  pass.as(labels::epilogue)->add(residual, {branch}, sum);
}

MatmulInput BranchEnd::recompute_input(const Pass& pass, const Tensor& input) const {
  return norm_ ? linear_.wanted(pass, Direction::forward, input) : MatmulInput{input};
}

void BranchEnd::recompute(const Pass& pass, const MatmulInput& input) const {
  if (!norm_) return linear_.prepare_backward(pass, input.values);
  pass.as(labels::epilogue)->apply_epilogue(linear_.forward(pass, input, pass[before_norm_]));
}

MatmulInput BranchEnd::gradient_input(const Pass& pass, const Tensor& sum_gradient) const {
  return norm_ ? MatmulInput{sum_gradient} : linear_.wanted(pass, Direction::backward, sum_gradient);
}

Epilogue BranchEnd::backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                             const Tensor& input_gradient) const {
  if (!norm_) return linear_.backward(pass, input, sum_gradient, input_gradient);
  const Tensor before_norm = pass[before_norm_];  // its gradient replaces it
  pass.as(labels::norm)
      ->normalize_backward(before_norm, norm_->norm(), sum_gradient,
                           linear_.wanted(pass, Direction::backward, before_norm), Write::replace);
  return linear_.backward(pass, input, before_norm, input_gradient);
}

BlockCost BranchEnd::cost(const CostBasis& basis) const {
  const double hidden = basis.bytes(static_cast<double>(linear_.outputs()));
  const double result = linear_.result_bytes(basis, Direction::forward);
  const Costs matmul = linear_.cost(basis, Direction::forward);
  if (!norm_) {
    return {.forward = matmul + Costs{{.label = labels::epilogue, .bytes = result + 2 * hidden, .launches = 2}},
            .backward = linear_.cost(basis, Direction::backward),
            .recompute = linear_.prepare_backward_cost(basis)};
  }
  const Costs to_norm = matmul + Costs{{labels::epilogue, result + hidden}};
  return {.forward = to_norm + Costs{{labels::norm, 2 * hidden}, {labels::epilogue, 3 * hidden}},
          .backward = Costs{{labels::norm, 3 * hidden}} + linear_.cost(basis, Direction::backward),
          .recompute = to_norm};
}

}  // namespace pptrain
