#include "pptrain/backend/backend.hpp"
#include "pptrain/backend/profile.hpp"

namespace pptrain {

FrozenMatrix FrozenMatrix::output_range(int64_t first, int64_t count) const {
  return {quantization,
          values.row_range(first, count),
          scales.empty() ? scales : scales.row_range(first, count),
          {absmax[0].empty() ? Tensor{} : absmax[0].column_range(first, count)}};
}

FrozenMatrix FrozenMatrix::input_range(int64_t first, int64_t count) const {
  expect(quantization != Quantization::none, "only quantized matrices to be cut by input");
  return {quantization,
          values.column_range(first / weights_per_element(quantization), count / weights_per_element(quantization)),
          scales.column_range(first / block_size, count / block_size),
          {Tensor{}, absmax[1].empty() ? Tensor{} : absmax[1].column_range(first, count)}};
}

MatmulInput MatmulInput::row_range(int64_t first, int64_t count) const {
  const auto rows = [&](const Tensor& matrix) { return matrix.empty() ? matrix : matrix.row_range(first, count); };
  const auto entries = [&](const Tensor& list) { return list.empty() ? list : list.column_range(first, count); };
  return {rows(values), entries(absmax), folded_norm, entries(inverse_rms), entries(dots), rows(forward_result)};
}

float int8_unit(DeviceKind kind, int64_t depth) {
  return 1 / (input_levels * traits_of(kind).weight_levels * static_cast<float>(hadamard_size(depth)));
}

void Backend::quantize_input(const QuantizedInput& quantized) {
  if (quantized.codes.empty()) return;
  measure_input({quantized.values, quantized.absmax});
  prepare_input({quantized.values, quantized.absmax}, {quantized.codes});
}

Epilogue Backend::frozen_matmul(const QuantizedInput& input, const FrozenMatrix& matrix, Direction direction,
                                const MatmulScratch& scratch, const Tensor& result) {
  const bool forward = direction == Direction::forward;
  Epilogue epilogue{result};
  if (matrix.quantization == Quantization::none) {
    ProfileScope(*this, labels::frozen_matmul)
        ->matmul(input.values, {matrix.values, forward}, matrix.output_scale, result, Write::replace);
    return epilogue;
  }
  const bool in_int8 = !input.codes.empty();
  const int64_t depth = input.values.columns;
  if (in_int8) {
    epilogue = {result, scratch.accumulators.reshaped(result.rows, result.columns), input.absmax,
                matrix.absmax_for(direction), matrix.output_scale * int8_unit(kind(), depth)};
  }
  // The weights are sliced along the result's columns, so that no dot product is split and rounded twice.
  const DType type = in_int8 ? DType::i8 : result.type;
  const int64_t widest = scratch.dequantized.bytes() / size_of(type) / depth / block_size * block_size;
  expect(widest > 0, "scratch for one slice of weights");
  const int64_t width = even_share(result.columns, widest, block_size);
  for (int64_t first = 0; first < result.columns; first += width) {
    const int64_t count = std::min(width, result.columns - first);
    const FrozenMatrix slice = forward ? matrix.output_range(first, count) : matrix.input_range(first, count);
    if (in_int8) {
      const Tensor codes = scratch.dequantized.reshaped(count, depth, type);
      ProfileScope(*this, labels::dequantize)->requantize_to_int8(slice, direction, codes);
      ProfileScope(*this, labels::int8_matmul)
          ->matmul(input.codes, transpose(codes), 1, epilogue.accumulators.column_range(first, count), Write::replace);
    } else {
      const Tensor weights = scratch.dequantized.reshaped(slice.outputs(), slice.inputs());
      ProfileScope(*this, labels::dequantize)->dequantize(slice, weights);
      ProfileScope(*this, labels::frozen_matmul)
          ->matmul(input.values, {weights, forward}, matrix.output_scale, result.column_range(first, count),
                   Write::replace);
    }
  }
  return epilogue;
}

}  // namespace pptrain
