#include "pptrain/core/backend.hpp"
#include "pptrain/core/error.hpp"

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
          {largest[0].empty() ? Tensor{} : largest[0].column_range(first, count)}};
}

FrozenMatrix FrozenMatrix::input_range(int64_t first, int64_t count) const {
  expect(quantization != Quantization::none, "only quantized matrices to be cut by input");
  return {quantization,
          values.column_range(first / weights_per_byte(quantization), count / weights_per_byte(quantization)),
          scales.column_range(first / block_size, count / block_size),
          {Tensor{}, largest[1].empty() ? Tensor{} : largest[1].column_range(first, count)}};
}

Pending Backend::multiply_frozen(const Operand& input, const FrozenMatrix& matrix, Direction direction,
                                 const ProductScratch& scratch, const Tensor& result) {
  const bool forward = direction == Direction::forward;
  Pending pending{result};
  if (matrix.quantization == Quantization::none) {
    multiply(input.values, {matrix.values, forward}, 1, result, Write::replace);
    return pending;
  }
  const bool in_8_bits = !input.codes.empty();
  const int64_t depth = input.values.columns;
  if (in_8_bits) {
    const float unit =
        1 / (operand_levels * traits_of(kind()).weight_levels * static_cast<float>(rotation_size(depth)));
    pending = {result, scratch.sums.reshaped(result.rows, result.columns), input.largest, matrix.largest_for(direction),
               unit};
  }
  // Slices follow the result's columns, so no sum is split and rounded twice.
  const DType type = in_8_bits ? DType::i8 : result.type;
  const int64_t widest = scratch.expansion.bytes() / size_of(type) / depth / block_size * block_size;
  expect(widest > 0, "scratch for one slice of weights");
  const int64_t width = even_share(result.columns, widest, block_size);
  for (int64_t first = 0; first < result.columns; first += width) {
    const int64_t count = std::min(width, result.columns - first);
    const FrozenMatrix slice = forward ? matrix.output_range(first, count) : matrix.input_range(first, count);
    if (in_8_bits) {
      const Tensor codes = scratch.expansion.reshaped(count, depth, type);
      expand_rotated(slice, direction, codes);
      multiply(input.codes, transpose(codes), 1, pending.sums.column_range(first, count), Write::replace);
    } else {
      const Tensor weights = scratch.expansion.reshaped(slice.outputs(), slice.inputs());
      expand(slice, weights);
      multiply(input.values, {weights, forward}, 1, result.column_range(first, count), Write::replace);
    }
  }
  return pending;
}

}  // namespace pptrain
