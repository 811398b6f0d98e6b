#include "pptrain/model/linear.hpp"

namespace pptrain {

namespace {

/// The CPU's fp32 has no fused kernels.
bool has_strip_kernels(const CostBasis& basis) { return basis.element_bytes < sizeof(float); }

struct AdaptedSizes {
  double parameters = 0;
  double outputs = 0;
  double projections = 0;
};

AdaptedSizes adapted_sizes(const std::vector<const TensorSpec*>& weights, const AdapterSpec& adapter) {
  AdaptedSizes sizes;
  for (const TensorSpec* weight : weights) {
    if (!adapter.adapts(*weight)) continue;
    sizes.parameters += static_cast<double>(adapter.rank * (weight->rows + weight->columns));
    sizes.outputs += static_cast<double>(weight->rows);
    ++sizes.projections;
  }
  return sizes;
}

}  // namespace

double Linear::result_bytes(const CostBasis& basis, Direction direction) const {
  const auto width = static_cast<double>(width_of(direction));
  return basis.int8_matmul ? basis.tokens * width * sizeof(int32_t) : basis.bytes(width);
}

Costs Linear::measure_cost(const CostBasis& basis, Direction direction) const {
  if (!basis.int8_matmul || !has_strip_kernels(basis)) return {};
  return {
      {.label = labels::quantize_input, .bytes = basis.bytes(static_cast<double>(depth_of(direction))), .launches = 2}};
}

Costs Linear::preparation_cost(const CostBasis& basis, Direction direction, bool with_codes) const {
  const bool forward = direction == Direction::forward;
  const auto depth = static_cast<double>(depth_of(direction));
  const auto [parameters, adapted_outputs, adapted] = adapted_sizes(weights_, *room_for_);
  const double flops = (forward ? 2 : 4) * basis.tokens * parameters;
  const bool is_fused =
      has_strip_kernels(basis) && is_adapted() &&
      (forward ? rank_groups() <= static_cast<int64_t>(most_deltas) : room_for_->stored_rank() <= group_ranks);
  Costs costs;
  if (with_codes || is_fused) {
    costs.push_back({with_codes ? labels::quantize_input : labels::lora,
                     basis.bytes(depth) + (with_codes ? basis.tokens * depth : 0), is_fused ? flops : 0,
                     Arithmetic::matmul, is_fused ? 2.0 : 1.0});
  }
  if (!is_adapted()) return costs;
  // With dropout, the library reads each projection's input once it has been read and written masked.
  const double input_readings = (room_for_->dropout > 0 ? 3 * adapted : 1) * static_cast<double>(inputs());
  if (!is_fused) {
    costs.push_back({labels::lora, basis.bytes(forward ? input_readings : 2 * adapted_outputs), flops,
                     Arithmetic::matmul, forward ? 1 : 2 * adapted});
  }
  // A's gradient comes with the epilogue, where its ranks fit the registers.
  const int64_t most_groups = role_ == LinearRole::starts_block ? most_deltas : 1;
  if (!forward && !(with_codes && is_fused && inputs() % strip_width == 0 && rank_groups() <= most_groups))
    costs.push_back({labels::lora, basis.bytes(input_readings)});
  if (room_for_->dora)
    costs.push_back({.label = labels::lora, .bytes = basis.bytes(4 * static_cast<double>(outputs())), .launches = 2});
  return costs;
}

Costs Linear::cost(const CostBasis& basis, Direction direction) const {
  const auto weights = static_cast<double>(inputs() * outputs());
  const double operand_bytes = basis.int8_matmul ? 1 : basis.element_bytes;
  const bool is_quantized = frozen_.quantization != Quantization::none;
  // Each slice of tokens reads the weights again, and quantized ones are first written out, a slice at a time.
  const double readings = std::ceil(basis.tokens / static_cast<double>(rows_));
  const double slices = readings * (is_quantized ? std::ceil(weights * operand_bytes / basis.dequantized_bytes) : 1);
  const double read = (readings * weights + basis.tokens * static_cast<double>(depth_of(direction))) * operand_bytes;
  Costs costs{{basis.int8_matmul ? labels::int8_matmul : labels::frozen_matmul, read + result_bytes(basis, direction),
               2 * basis.tokens * weights, basis.int8_matmul ? Arithmetic::int8_matmul : Arithmetic::matmul, slices}};
  if (is_quantized) {
    const auto stored = static_cast<double>(frozen_.values.bytes() + frozen_.scales.bytes());
    costs.push_back(
        {.label = labels::dequantize, .bytes = readings * (stored + weights * operand_bytes), .launches = slices});
  }
  return costs + preparation_cost(basis, direction, basis.int8_matmul);
}

}  // namespace pptrain
