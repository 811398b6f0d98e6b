#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "pptrain/core/nf4.hpp"
#include "trial.hpp"

namespace pptrain {
namespace {

Matrix transposed(const Matrix& matrix) {
  return {matrix.columns, matrix.rows, [&](int64_t row, int64_t column) { return matrix(column, row); }};
}

Matrix product_of(const Matrix& left, const Matrix& right, double scale, const Matrix& addend) {
  Matrix result = addend;
  for (int64_t row = 0; row < left.rows; ++row) {
    for (int64_t k = 0; k < left.columns; ++k) {
      for (int64_t column = 0; column < right.columns; ++column)
        result(row, column) += scale * left(row, k) * right(k, column);
    }
  }
  return result;
}

struct ProductCase {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  bool left_transposed;
  bool right_transposed;
  Write write;
};

void check_multiply(Trial& trial, const ProductCase& shape) {
  trial.begin(fmt::format("multiply {} x {} x {}", shape.rows, shape.depth, shape.columns));
  // A transposed left factor is a weight's gradient, which is summed in f32.
  const DType type = shape.left_transposed ? DType::f32 : trial.precision;
  const Matrix left = trial.random(shape.rows, shape.depth);
  const Matrix right = trial.random(shape.depth, shape.columns);
  const Matrix before = trial.random(shape.rows, shape.columns, shape.write == Write::add ? 1 : 0, type);
  const Tensor result =
      shape.write == Write::add ? trial.put(before, type) : trial.blank(shape.rows, shape.columns, type);
  trial.backend.multiply({trial.put(shape.left_transposed ? transposed(left) : left), shape.left_transposed},
                         {trial.put(shape.right_transposed ? transposed(right) : right), shape.right_transposed}, 1.5F,
                         result, shape.write);
  // Tensor cores truncate as they add, which an f32 result shows.
  trial.compare("result", result, product_of(left, right, 1.5, before), shape.left_transposed ? 16 : 2);
}

/// The terms lie eight columns apart, and share their two matrices of tokens, as a product's adapters do.
void check_terms(Trial& trial, int64_t rows, int64_t rank, const std::vector<int64_t>& widths) {
  trial.begin(fmt::format("gradients of {} terms of rank {} over {} tokens", widths.size(), rank, rows));
  const auto columns_of = [](const Matrix& matrix, int64_t first, int64_t count) {
    return Matrix{matrix.rows, count, [&](int64_t row, int64_t column) { return matrix(row, first + column); }};
  };
  const Matrix incoming = trial.random(rows, std::reduce(widths.begin(), widths.end()) + 8 * std::ssize(widths));
  const Matrix lows = trial.random(rows, rank * std::ssize(widths));
  const Tensor stored_lows = trial.put(lows);
  const Tensor low_gradients = trial.blank(rows, lows.columns);
  std::vector<TermGradients> terms;
  std::vector<std::pair<Matrix, Matrix>> wanted;
  for (int64_t i = 0, first = 8; i < std::ssize(widths); first += widths[i++] + 8) {
    const Matrix factor = trial.random(widths[i], rank);
    const Matrix before = trial.random(widths[i], rank, 1, DType::f32);
    const Matrix own = columns_of(incoming, first, widths[i]);
    terms.push_back({{stored_lows.column_range(i * rank, rank), trial.put(factor), first},
                     low_gradients.column_range(i * rank, rank),
                     trial.put(before, DType::f32)});
    wanted.emplace_back(product_of(own, factor, 1.5, {rows, rank}),
                        product_of(transposed(own), columns_of(lows, i * rank, rank), 1.5, before));
  }
  trial.backend.backward_terms(trial.put(incoming), terms, 1.5F);
  trial.compare("low", low_gradients,
                {rows, lows.columns,
                 [&](int64_t row, int64_t column) { return wanted[column / rank].first(row, column % rank); }},
                2);
  for (size_t i = 0; i < terms.size(); ++i) trial.compare("factor", terms[i].factor, wanted[i].second, 16);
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
  const Tensor expanded = trial.blank(outputs, inputs);
  trial.backend.expand(matrix, expanded);
  trial.compare("weights", expanded, levels, 0.25);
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
  const Tensor expanded = trial.blank(outputs, inputs);
  trial.backend.expand(matrix, expanded);
  trial.compare("weights", expanded, reference.values);
  if (depth == Depth::quick || outputs % block_size != 0) return;

  const ProductScratch scratch{trial.blank(1, 128 * std::max(outputs, inputs)), {}};  // so that it takes several slices
  const Matrix rounded = trial.get(expanded);
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    const Matrix right = direction == Direction::forward ? transposed(rounded) : rounded;
    const Matrix input = trial.random(trial.tokens(37), right.rows);
    const Pending result = trial.backend.multiply_frozen({trial.put(input)}, matrix, direction, scratch,
                                                         trial.blank(input.rows, right.columns));
    trial.compare(direction == Direction::forward ? "forward" : "backward", result.values,
                  product_of(input, right, 1, {input.rows, right.columns}), 2);
  }
}

void check_8_bit_products(Trial& trial, Quantization format, int64_t outputs, int64_t inputs, DType stored) {
  trial.begin(fmt::format("8-bit product with {} x {} from {}", outputs, inputs, name_of(stored)));
  const FrozenMatrix matrix{format,
                            trial.blank(outputs, inputs / weights_per_byte(format), DType::u8),
                            trial.blank(outputs, inputs / block_size, stored),
                            {trial.blank(1, outputs, DType::f32), trial.blank(1, inputs, DType::f32)}};
  trial.backend.quantize(trial.put(trial.random(outputs, inputs, 0.1, stored), stored), matrix);
  const Tensor expanded = trial.blank(outputs, inputs);
  trial.backend.expand(matrix, expanded);
  const Matrix weights = trial.get(expanded);
  const int64_t rows = trial.patch_rows(13);
  const int64_t widest = std::max(outputs, inputs);
  const ProductScratch scratch{trial.blank(1, block_size * widest), trial.blank(1, rows * widest, DType::i32)};
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    const Matrix right = direction == Direction::forward ? transposed(weights) : weights;
    Matrix input = trial.random(rows, right.rows);
    // An outlier in each row, for the rotation to spread.
    for (int64_t row = 0; row < rows; ++row) input(row, trial.random_below(right.rows)) = 16;
    const Operand operand{trial.put(input), trial.blank(rows, right.rows, DType::i8), trial.blank(1, rows, DType::f32)};
    trial.backend.measure_rotated(matrix, direction);
    trial.backend.encode(operand);
    const Pending result =
        trial.backend.multiply_frozen(operand, matrix, direction, scratch, trial.blank(rows, right.columns));
    trial.backend.resolve(result);
    // Rounding leaves a deviation of about 1 / levels, and the worst of some thousand values is under five of those.
    trial.compare_within(direction == Direction::forward ? "forward" : "backward", result.values,
                         product_of(input, right, 1, {rows, right.columns}),
                         7 / traits_of(trial.backend.kind()).weight_levels);
  }
}

}  // namespace

std::pair<Pending, Matrix> random_pending(Trial& trial, int64_t rows, int64_t columns, double size) {
  const Matrix sums{rows, columns, [&](int64_t, int64_t) { return trial.random_below(2'000'001) - 1'000'000; }};
  const Matrix row_largest = trial.random(1, rows, 1, DType::f32);
  const Matrix column_largest = trial.random(1, columns, size, DType::f32);
  const Matrix bias = trial.random(1, columns, 1, DType::f32);
  std::vector<int32_t> keys(rows);
  for (int32_t& key : keys) key = trial.random_below(int64_t{1} << 32);
  Pending pending{trial.blank(rows, columns),
                  trial.put(sums, DType::i32),
                  trial.put(row_largest, DType::f32),
                  trial.put(column_largest, DType::f32),
                  0x1p-19F,
                  trial.put(bias, DType::f32),
                  {},
                  0.25F,
                  trial.put(keys)};
  Matrix result{rows, columns, [&](int64_t row, int64_t column) {
                  return sums(row, column) * pending.unit * row_largest(0, row) * column_largest(0, column) +
                         bias(0, column);
                }};
  const auto add_term = [&](int64_t rank, int64_t first, int64_t count, const DropoutMask& mask) {
    const Matrix low = trial.random(rows, rank);
    const Matrix factor = trial.random(count, rank);
    pending.terms.push_back({trial.put(low), trial.put(factor), first, mask});
    const Matrix term = product_of(low, transposed(factor), pending.term_scale, {rows, count});
    for (int64_t i = 0; i < rows * count; ++i) {
      const uint64_t drawn = mask.draw(keys[i / count], i % count / DropoutMask::group);
      result(i / count, first + i % count) +=
          term.values[i] * mask.factor(drawn, static_cast<int>(i % DropoutMask::group));
    }
  };
  const int64_t third = round_up(columns / 3, 8);
  add_term(24, 0, columns, {random_key(0, "mask"), 0.3F});
  if (third < columns) add_term(8, third, std::min(third, columns - third), {});
  add_term(16, columns - 8, 8, {});
  return {pending, result};
}

void check_products(Trial& trial, Depth depth) {
  check_multiply(trial, {trial.tokens(9), 64, 24, false, true, Write::add});
  check_multiply(trial, {24, trial.tokens(9), 8, true, false, Write::add});
  for (const DType stored : {DType::bf16, DType::f16, DType::f32}) {
    check_frozen(trial, 3, 192, stored, depth);
    check_int8(trial, depth == Depth::quick ? 3 : 67, 320, stored);
  }
  check_8_bit_products(trial, Quantization::nf4, 64, 256, DType::bf16);
  check_terms(trial, trial.tokens(9), 16, {24, 8});
  if (depth == Depth::quick) return;
  check_terms(trial, trial.tokens(520), 16, {1160, 72, 512});
  check_terms(trial, trial.tokens(131), 8, {136});
  check_terms(trial, trial.tokens(9), 24, {72, 8});
  check_8_bit_products(trial, Quantization::nf4, 768, 320, DType::f32);
  check_8_bit_products(trial, Quantization::int8, 384, 4352, DType::f16);
  check_multiply(trial, {trial.tokens(131), 8, 328, false, true, Write::replace});
  check_multiply(trial, {trial.tokens(1), 520, 8, false, false, Write::replace});
  check_multiply(trial, {trial.tokens(257), 136, 200, false, false, Write::add});
  check_multiply(trial, {16, trial.tokens(300), 456, true, false, Write::add});
  check_frozen(trial, 448, 320, DType::bf16, depth);
  check_frozen(trial, 64, 704, DType::f16, depth);
}

}  // namespace pptrain
