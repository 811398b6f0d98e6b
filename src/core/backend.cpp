#include "pptrain/core/backend.hpp"

#include <algorithm>
#include <vector>

#include "pptrain/core/error.hpp"

namespace pptrain {

DeviceTraits traits_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return {DType::f32, 1, 256 * mebibyte, 1024, 16 * mebibyte};
  return {DType::bf16, 128, gibibyte, 4096, 128 * mebibyte};
}

FrozenMatrix FrozenMatrix::output_range(int64_t first, int64_t count) const {
  return {quantization, values.row_range(first, count),
          quantization == Quantization::none ? scales : scales.row_range(first, count)};
}

FrozenMatrix FrozenMatrix::input_range(int64_t first, int64_t count) const {
  expect(quantization != Quantization::none, "only quantized matrices to be cut by input");
  return {quantization,
          values.column_range(first / weights_per_byte(quantization), count / weights_per_byte(quantization)),
          scales.column_range(first / block_size, count / block_size)};
}

void check_product(const Factor& left, const Factor& right, const Tensor& result) {
  expect(left.columns() == right.rows() && left.rows() == result.rows && right.columns() == result.columns,
         "factors that fit their product");
}

Pending Backend::multiply_frozen(const Operand& input, const FrozenMatrix& matrix, Direction direction,
                                 const Tensor& scratch, const Tensor& result, Write write) {
  const bool forward = direction == Direction::forward;
  if (matrix.quantization == Quantization::none) {
    multiply(input.values, {matrix.values, forward}, 1, result, write);
    return {result};
  }
  // Slices follow the result's columns, so no sum is split and rounded twice. Equal slices keep the last one large.
  const int64_t widest = scratch.count() / input.values.columns / block_size * block_size;
  expect(widest > 0, "scratch for one slice of weights");
  const int64_t width = round_up(divide_up(result.columns, divide_up(result.columns, widest)), block_size);
  for (int64_t first = 0; first < result.columns; first += width) {
    const int64_t count = std::min(width, result.columns - first);
    const FrozenMatrix slice = forward ? matrix.output_range(first, count) : matrix.input_range(first, count);
    const Tensor weights = scratch.reshaped(slice.outputs(), slice.inputs());
    expand(slice, weights);
    multiply(input.values, {weights, forward}, 1, result.column_range(first, count), write);
  }
  return {result};
}

void upload_as(Backend& backend, const void* source, DType source_type, const Tensor& destination) {
  if (source_type == destination.type) return backend.upload(source, destination);
  std::vector<std::byte> converted(destination.bytes());
  convert(source, source_type, converted.data(), destination.type, destination.count());
  backend.upload(converted.data(), destination);
}

}  // namespace pptrain
