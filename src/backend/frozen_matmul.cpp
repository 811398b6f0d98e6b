#include "pptrain/backend/backend.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

constexpr std::array<std::string_view, 3> quantization_names{"nf4", "int8", "none"};

}  // namespace

std::string_view name_of(Quantization format) { return quantization_names.at(static_cast<size_t>(format)); }

Quantization quantization_named(std::string_view name) {
  const auto* const found = std::ranges::find(quantization_names, name);
  if (found == quantization_names.end()) refuse("the quantization \"{}\" is unknown. Update pptrain", name);
  return static_cast<Quantization>(found - quantization_names.begin());
}

FrozenMatrix FrozenMatrix::output_range(int64_t first, int64_t count) const {
  return {quantization,
          values.row_range(first, count),
          scales.empty() ? scales : scales.row_range(first, count),
          {absmax[0].empty() ? Tensor{} : absmax[0].column_range(first, count)}};
}

FrozenMatrix FrozenMatrix::input_range(int64_t first, int64_t count) const {
  expect(quantization != Quantization::none, "only quantized matrices to be cut by input");
  return {quantization,
          values.column_range(first / weights_per_byte(quantization), count / weights_per_byte(quantization)),
          scales.column_range(first / block_size, count / block_size),
          {Tensor{}, absmax[1].empty() ? Tensor{} : absmax[1].column_range(first, count)}};
}

Epilogue Backend::frozen_matmul(const QuantizedInput& input, const FrozenMatrix& matrix, Direction direction,
                                const MatmulScratch& scratch, const Tensor& result) {
  const bool forward = direction == Direction::forward;
  Epilogue epilogue{result};
  if (matrix.quantization == Quantization::none) {
    matmul(input.values, {matrix.values, forward}, 1, result, Write::replace);
    return epilogue;
  }
  const bool int8_choice = !input.codes.empty();
  const int64_t depth = input.values.columns;
  if (int8_choice) {
    const float unit = 1 / (input_levels * traits_of(kind()).weight_levels * static_cast<float>(hadamard_size(depth)));
    epilogue = {result, scratch.accumulators.reshaped(result.rows, result.columns), input.absmax,
                matrix.absmax_for(direction), unit};
  }
  // Slices follow the result's columns, so no sum is split and rounded twice.
  const DType type = int8_choice ? DType::i8 : result.type;
  const int64_t widest = scratch.dequantized.bytes() / size_of(type) / depth / block_size * block_size;
  expect(widest > 0, "scratch for one slice of weights");
  const int64_t width = even_share(result.columns, widest, block_size);
  for (int64_t first = 0; first < result.columns; first += width) {
    const int64_t count = std::min(width, result.columns - first);
    const FrozenMatrix slice = forward ? matrix.output_range(first, count) : matrix.input_range(first, count);
    if (int8_choice) {
      const Tensor codes = scratch.dequantized.reshaped(count, depth, type);
      requantize_to_int8(slice, direction, codes);
      matmul(input.codes, transpose(codes), 1, epilogue.accumulators.column_range(first, count), Write::replace);
    } else {
      const Tensor weights = scratch.dequantized.reshaped(slice.outputs(), slice.inputs());
      dequantize(slice, weights);
      matmul(input.values, {weights, forward}, 1, result.column_range(first, count), Write::replace);
    }
  }
  return epilogue;
}

}  // namespace pptrain
