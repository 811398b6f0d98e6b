#include <fmt/format.h>

#include <algorithm>

#include "pptrain/backend/nf4.hpp"
#include "trial.hpp"

namespace pptrain {
namespace {

struct MatmulCase {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  bool left_transposed;
  bool right_transposed;
  Write write;
};

void check_matmul(Trial& trial, const MatmulCase& shape) {
  trial.begin(fmt::format("multiply {} x {} x {}", shape.rows, shape.depth, shape.columns));
  // A transposed left factor is a weight's gradient, which is summed in f32.
  const DType type = shape.left_transposed ? DType::f32 : trial.precision;
  const Matrix left = trial.random(shape.rows, shape.depth);
  const Matrix right = trial.random(shape.depth, shape.columns);
  const Matrix before = trial.random(shape.rows, shape.columns, shape.write == Write::add ? 1 : 0, type);
  const Tensor result =
      shape.write == Write::add ? trial.put(before, type) : trial.blank(shape.rows, shape.columns, type);
  trial.backend.matmul({trial.put(shape.left_transposed ? transposed(left) : left), shape.left_transposed},
                       {trial.put(shape.right_transposed ? transposed(right) : right), shape.right_transposed}, 1.5F,
                       result, shape.write);
  // Tensor cores truncate as they add, which an f32 result shows.
  trial.compare("result", result, matmul_of(left, right, 1.5, before), shape.left_transposed ? 16 : 2);
}

struct Nf4Reference {
  explicit Nf4Reference(const Matrix& weights)
      : scales(weights.rows, weights.columns / block_size),
        bytes(weights.rows, weights.columns / 2),
        values(weights.rows, weights.columns) {
    const nf4::Levels levels;
    for (int64_t i = 0; i < std::ssize(weights.values); ++i) {
      double& scale = scales.values[i / block_size];
      scale = std::max(scale, std::abs(weights.values[i]));
    }
    for (int64_t i = 0; i < std::ssize(weights.values); ++i) {
      const auto scale = static_cast<float>(scales.values[i / block_size]);
      const float scaled = scale == 0 ? 0 : static_cast<float>(weights.values[i]) * (1 / scale);
      const float* level =
          std::ranges::min_element(levels.values, {}, [&](double at) { return std::abs(at - scaled); });
      bytes.values[i / 2] += static_cast<double>(level - levels.values) * (i % 2 == 0 ? 16 : 1);
      values.values[i] = *level * scale;
    }
  }

  Matrix scales;
  Matrix bytes;
  Matrix values;
};

void check_int8(Trial& trial, int64_t outputs, int64_t inputs, DType stored) {
  trial.begin(fmt::format("int8 {} x {} from {}", outputs, inputs, name_of(stored)));
  // Weights that lie within a third of a step of a level, so that the nearest is beyond doubt in any type.
  Matrix weights(outputs, inputs);
  Matrix levels(outputs, inputs);
  for (int64_t i = block_size; i < outputs * inputs; ++i) {
    const int code = i % block_size == i / block_size % block_size ? -127 : trial.random_below(127) - 63;
    const double scale = 0x1p-10 * (1 << i / block_size % 3);
    levels.values[i] = code * scale;
    weights.values[i] = (code + (code == -127 ? 0 : (trial.random_below(3) - 1) / 4.0)) * scale;
  }
  const FrozenMatrix matrix{Quantization::int8, trial.blank(outputs, inputs, DType::u8),
                            trial.blank(outputs, inputs / block_size, stored)};
  trial.backend.quantize(trial.put(weights, stored), matrix);
  const Tensor dequantized = trial.blank(outputs, inputs);
  trial.backend.dequantize(matrix, dequantized);
  trial.compare("weights", dequantized, levels, 0.25);
}

void check_frozen(Trial& trial, int64_t outputs, int64_t inputs, DType stored, Depth depth) {
  trial.begin(fmt::format("NF4 {} x {} from {}", outputs, inputs, name_of(stored)));
  Matrix weights = trial.random(outputs, inputs, 0.1, stored);
  std::fill_n(weights.values.begin(), block_size, 0);
  const Nf4Reference reference(weights);
  const FrozenMatrix matrix{Quantization::nf4, trial.blank(outputs, inputs / 2, DType::u8),
                            trial.blank(outputs, inputs / block_size, stored)};
  trial.backend.quantize(trial.put(weights, stored), matrix);
  trial.compare_exactly("codes", matrix.values, reference.bytes);
  trial.compare_exactly("scales", matrix.scales, reference.scales);
  const Tensor dequantized = trial.blank(outputs, inputs);
  trial.backend.dequantize(matrix, dequantized);
  trial.compare("weights", dequantized, reference.values);
  if (depth == Depth::quick || outputs % block_size != 0) return;

  const MatmulScratch scratch{trial.blank(1, 128 * std::max(outputs, inputs)), {}};  // so that it takes several slices
  const Matrix rounded = trial.get(dequantized);
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    const Matrix right = direction == Direction::forward ? transposed(rounded) : rounded;
    const Matrix input = trial.random(trial.tokens(37), right.rows);
    const Epilogue result = trial.backend.frozen_matmul({trial.put(input)}, matrix, direction, scratch,
                                                        trial.blank(input.rows, right.columns));
    trial.compare(direction == Direction::forward ? "forward" : "backward", result.values,
                  matmul_of(input, right, 1, {input.rows, right.columns}), 2);
  }
}

void check_int8_matmul(Trial& trial, Quantization format, int64_t outputs, int64_t inputs, DType stored,
                       double size = 0.1) {
  trial.begin(fmt::format("int8 matmul with {} x {} from {}", outputs, inputs, name_of(stored)));
  const auto dense = [&](int64_t columns, DType type) {
    return trial.blank(1, outputs * columns, type).reshaped(outputs, columns);
  };
  const FrozenMatrix matrix{format,
                            dense(inputs / weights_per_element(format), DType::u8),
                            dense(inputs / block_size, stored),
                            {trial.blank(1, outputs, DType::f32), trial.blank(1, inputs, DType::f32)}};
  Matrix original = trial.random(outputs, inputs, size, stored);
  std::fill_n(original.values.begin() + inputs, inputs, 0);
  trial.backend.quantize(trial.put(original, stored), matrix);
  const Tensor dequantized = trial.blank(outputs, inputs);
  trial.backend.dequantize(matrix, dequantized);
  const Matrix weights = trial.get(dequantized);
  const int64_t rows = trial.tile_rows(13);
  const int64_t widest = std::max(outputs, inputs);
  const MatmulScratch scratch{trial.blank(1, block_size * widest), trial.blank(1, rows * widest, DType::i32)};
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    const Matrix right = direction == Direction::forward ? transposed(weights) : weights;
    Matrix input = trial.random(rows, right.rows);
    // An outlier in each row, for the rotation to spread.
    for (int64_t row = 0; row < rows; ++row) input(row, trial.random_below(right.rows)) = 16;
    const QuantizedInput quantized{trial.put(input), trial.blank(rows, right.rows, DType::i8),
                                   trial.blank(1, rows, DType::f32)};
    trial.backend.measure_int8_absmax(matrix, direction);
    trial.backend.quantize_input(quantized);
    const Epilogue result =
        trial.backend.frozen_matmul(quantized, matrix, direction, scratch, trial.blank(rows, right.columns));
    trial.backend.apply_epilogue(result);
    // Rounding leaves a deviation of about 1 / levels, and the worst of some thousand values is under five of those.
    trial.compare_within(direction == Direction::forward ? "forward" : "backward", result.values,
                         matmul_of(input, right, 1, {rows, right.columns}),
                         7 / traits_of(trial.backend.kind()).weight_levels);
  }
}

}  // namespace

void check_matmuls(Trial& trial, Depth depth) {
  check_matmul(trial, {trial.tokens(9), 64, 24, false, true, Write::add});
  check_matmul(trial, {24, trial.tokens(9), 8, true, false, Write::add});
  for (const DType stored : {DType::bf16, DType::f16, DType::f32}) {
    check_frozen(trial, 3, 192, stored, depth);
    check_int8(trial, depth == Depth::quick ? 3 : 67, 320, stored);
  }
  check_int8_matmul(trial, Quantization::nf4, 64, 256, DType::bf16);
  if (depth == Depth::quick) return;
  check_int8_matmul(trial, Quantization::nf4, 768, 320, DType::f32);
  check_int8_matmul(trial, Quantization::int8, 384, 4352, DType::f16);
  // Transforms of 64 and 128 that share a warp with another row, and scales beyond fp16's range.
  const bool has_range = trial.precision != DType::f16;
  check_int8_matmul(trial, Quantization::nf4, 320, 384, DType::bf16, has_range ? 1e6 : 8);
  check_int8_matmul(trial, Quantization::int8, 192, 192, DType::f32, has_range ? 1e-12 : 1e-2);
  check_matmul(trial, {trial.tokens(131), 8, 328, false, true, Write::replace});
  check_matmul(trial, {trial.tokens(1), 520, 8, false, false, Write::replace});
  check_matmul(trial, {trial.tokens(257), 136, 200, false, false, Write::add});
  check_matmul(trial, {16, trial.tokens(300), 456, true, false, Write::add});
  check_frozen(trial, 448, 320, DType::bf16, depth);
  check_frozen(trial, 64, 704, DType::f16, depth);
}

}  // namespace pptrain
