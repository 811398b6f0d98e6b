#include "pptrain/model/linear.hpp"

namespace pptrain {

double Linear::code_bytes(const CostBasis& basis, Direction direction) const {
  return basis.int8_matmul ? basis.tokens * static_cast<double>(depth_of(direction)) : 0;
}

double Linear::result_bytes(const CostBasis& basis, Direction direction) const {
  const auto width = static_cast<double>(width_of(direction));
  return basis.int8_matmul ? basis.tokens * width * sizeof(int32_t) : basis.bytes(width);
}

Costs Linear::quantize_cost(const CostBasis& basis, Direction direction) const {
  if (!basis.int8_matmul) return {};
  return {
      {labels::quantize_input, basis.bytes(static_cast<double>(depth_of(direction))) + code_bytes(basis, direction)}};
}

Costs Linear::lora_cost(const CostBasis& basis, Direction direction) const {
  if (low_rank_.empty()) return {};
  const bool forward = direction == Direction::forward;
  double parameters = 0;
  double adapted_outputs = 0;
  double adapted = 0;
  for (const TensorSpec* weight : weights_) {
    if (!room_for_->adapts(*weight)) continue;
    parameters += static_cast<double>(room_for_->rank * (weight->rows + weight->columns));
    adapted_outputs += static_cast<double>(weight->rows);
    ++adapted;
  }
  // With dropout, each projection's input is read, written masked, and read again.
  const double input_readings = room_for_->dropout > 0 ? 3 * adapted : 1;
  double width = input_readings * static_cast<double>(inputs()) + (forward ? 0 : adapted_outputs);
  if (room_for_->dora) width += 4 * static_cast<double>(outputs());
  return {{labels::lora, basis.bytes(width), (forward ? 2 : 4) * basis.tokens * parameters, Arithmetic::matmul,
           forward ? 1.0 : 3.0}};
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
  return costs + lora_cost(basis, direction);
}

}  // namespace pptrain
