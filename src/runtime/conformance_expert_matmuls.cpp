#include <fmt/format.h>

#include "experts_trial.hpp"
#include "pptrain/backend/int8.hpp"
#include "pptrain/backend/nf4.hpp"

namespace pptrain {
namespace {

struct ExpertMatmulCase {
  Quantization format;
  DType scale_type;
  int64_t outputs;
  int64_t inputs;
  int64_t rank;
  std::vector<int64_t> counts;  ///< as for route_with_counts
};

double stored_level(Quantization format, std::span<const uint8_t> codes, int64_t index) {
  constexpr std::array mxfp4_magnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  if (format == Quantization::int8) return int8::level_of(codes[index]);
  const bool is_nf4 = format == Quantization::nf4;
  const int code = (index % 2 == 0) == is_nf4 ? codes[index / 2] / 16 : codes[index / 2] % 16;
  return is_nf4 ? nf4::Levels().values[code] : mxfp4_magnitudes[code % 8] * (code < 8 ? 1 : -1);
}

/// Random codes and scales, and the weights that they stand for.
std::pair<ExpertMatrices, Matrix> random_experts(Trial& trial, const ExpertMatmulCase& shape, int64_t experts) {
  const int64_t rows = experts * shape.outputs;
  const auto dense = [&](int64_t columns, DType type) {
    return trial.blank(1, rows * columns, type).reshaped(rows, columns);
  };
  const auto upload = [&](const Matrix& values, const Tensor& destination) {
    upload_as(trial.backend, std::vector<float>(values.values.begin(), values.values.end()).data(), DType::f32,
              destination);
  };
  if (shape.format == Quantization::none) {
    const Matrix weights = trial.random(rows, shape.inputs, 0.1);
    const Tensor values = dense(shape.inputs, trial.precision);
    upload(weights, values);
    return {{{shape.format, values, {}}, experts}, weights};
  }
  const int64_t scale_width = weights_per_scale(shape.format);
  const FrozenMatrix stack{shape.format,
                           dense(shape.inputs / weights_per_element(shape.format), DType::u8),
                           dense(shape.inputs / scale_width, shape.scale_type),
                           {trial.blank(1, rows, DType::f32), trial.blank(1, experts * shape.inputs, DType::f32)}};
  std::vector<uint8_t> codes(stack.values.count());
  for (uint8_t& code : codes) code = 1 + trial.random_below(255);
  trial.backend.upload(codes.data(), stack.values);
  Matrix scales(rows, stack.scales.columns);
  if (shape.format == Quantization::mxfp4) {
    std::vector<uint8_t> exponents(scales.values.size());
    for (uint8_t& exponent : exponents) exponent = 120 + trial.random_below(2);
    std::ranges::transform(exponents, scales.values.begin(),
                           [](int exponent) { return std::ldexp(1.0, exponent - 127); });
    trial.backend.upload(exponents.data(), stack.scales);
  } else {
    for (double& scale : scales.values) scale = (64 + trial.random_below(64)) / 1024.0;
    upload(scales, stack.scales);
  }
  const Matrix weights{rows, shape.inputs, [&](int64_t row, int64_t column) {
                         return stored_level(shape.format, codes, row * shape.inputs + column) *
                                scales(row, column / scale_width);
                       }};
  return {{stack, experts}, weights};
}

void check_expert_direction(Trial& trial, const RoutedTokens& routed, const ExpertMatrices& experts,
                            const Matrix& weights, Direction direction, int64_t rank) {
  const bool forward = direction == Direction::forward;
  const RowPer row_per = forward ? RowPer::token : RowPer::choice;
  const int64_t width = experts.width(direction);
  const int64_t outputs = experts.outputs();
  const Matrix input = trial.random(forward ? routed.routing.tokens() : routed.count(), experts.depth(direction));
  const Matrix low = trial.random(routed.count(), rank, 0.3);
  const Matrix factor = trial.random(experts.experts * width, rank, 0.3);
  const Matrix wanted{routed.count(), width, [&](int64_t row, int64_t column) {
                        const int64_t expert = routed.rows[row].expert;
                        const int64_t source = routed.source_of(row, row_per);
                        double sum = 0;
                        for (int64_t i = 0; i < input.columns; ++i) {
                          sum += input(source, i) * (forward ? weights(expert * outputs + column, i)
                                                             : weights(expert * outputs + i, column));
                        }
                        for (int64_t i = 0; i < rank; ++i) sum += low(row, i) * factor(expert * width + column, i);
                        return sum;
                      }};
  const std::unique_ptr<ExpertOperations> operations = trial.backend.experts();
  const ExpertDelta delta = rank > 0 ? ExpertDelta{trial.put(low), trial.put(factor)} : ExpertDelta{};
  const Tensor scratch = trial.blank(1, outputs * experts.inputs());  // so that it takes several turns
  const auto multiplied = [&](const ExpertInput& rows) {
    const Tensor result = trial.blank(routed.count(), width);
    operations->matmul(routed.routing, rows, experts, direction, delta, scratch, result);
    return result;
  };
  const std::string name = forward ? "forward" : "backward";
  // A decoded weight is rounded as a level, and again with its scale.
  trial.compare(name, multiplied({row_per, trial.put(input)}), wanted, 3);
  if (experts.stack.quantization == Quantization::none) return;
  const ExpertInput quantized{row_per, trial.put(input), trial.blank(input.rows, input.columns, DType::i8),
                              trial.blank(1, input.rows, DType::f32)};
  operations->measure_int8_absmax(experts, direction);
  operations->quantize(quantized);
  trial.compare_within(name + " in int8", multiplied(quantized), wanted,
                       7 / traits_of(trial.backend.kind()).weight_levels);
}

void check_expert_matmul(Trial& trial, const ExpertMatmulCase& shape) {
  trial.begin(fmt::format("experts of {} x {} in {}", shape.outputs, shape.inputs, name_of(shape.format)));
  const RoutedTokens routed = route_with_counts(trial, shape.counts);
  const auto [experts, weights] = random_experts(trial, shape, routed.routing.experts());
  for (const Direction direction : {Direction::forward, Direction::backward})
    check_expert_direction(trial, routed, experts, weights, direction, shape.rank);
}

/// A NaN in a token reaches its rows, and one in an expert's scale reaches that expert's.
void check_nan_in_experts(Trial& trial) {
  trial.begin("experts with a NaN");
  const ExpertMatmulCase shape{Quantization::nf4, DType::f32, 64, 64, 0, {2, 3}};
  const RoutedTokens routed = route_with_counts(trial, shape.counts);
  const ExpertMatrices experts = random_experts(trial, shape, routed.routing.experts()).first;
  const float nan = NAN;
  trial.backend.upload(&nan, experts.stack.scales.row_range(7, 1));
  Matrix input = trial.random(routed.routing.tokens(), shape.inputs);
  input(1, 9) = NAN;
  const ExpertInput quantized{RowPer::token, trial.put(input), trial.blank(input.rows, input.columns, DType::i8),
                              trial.blank(1, input.rows, DType::f32)};
  const std::unique_ptr<ExpertOperations> operations = trial.backend.experts();
  operations->quantize(quantized);
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    operations->measure_int8_absmax(experts, direction);
    for (const ExpertInput& rows : {ExpertInput{RowPer::token, quantized.values}, quantized}) {
      const Tensor result = trial.blank(routed.count(), shape.outputs);
      operations->matmul(routed.routing, rows, experts, direction, {}, trial.blank(1, shape.outputs * shape.inputs),
                         result);
      compare_nan_rows(trial, rows.codes.empty() ? "exact" : "int8", result,
                       [&](int64_t row) { return routed.rows[row].token == 1 || routed.rows[row].expert == 0; });
    }
  }
}

void check_expert_lora(Trial& trial, RowPer row_per, int64_t columns, int64_t rank,
                       const std::vector<int64_t>& counts) {
  trial.begin(fmt::format("expert adapters of {} x {}", columns, rank));
  const RoutedTokens routed = route_with_counts(trial, counts);
  const Matrix input = trial.random(row_per == RowPer::token ? routed.routing.tokens() : routed.count(), columns);
  const Matrix factor = trial.random(routed.routing.experts() * columns, rank);
  const Matrix given_low = trial.random(routed.count(), rank);
  Matrix wanted_low(routed.count(), rank);
  Matrix wanted_gradient = trial.random(factor.rows, rank, 1, DType::f32);
  const Tensor low = trial.blank(routed.count(), rank);
  const Tensor gradient = trial.put(wanted_gradient, DType::f32);
  for (int64_t row = 0; row < routed.count(); ++row) {
    for (int64_t i = 0; i < columns * rank; ++i) {
      const double value = input(routed.source_of(row, row_per), i / rank);
      const int64_t factor_row = routed.rows[row].expert * columns + i / rank;
      wanted_low(row, i % rank) += 0.75 * value * factor(factor_row, i % rank);
      wanted_gradient(factor_row, i % rank) += value * given_low(row, i % rank);
    }
  }
  const std::unique_ptr<ExpertOperations> operations = trial.backend.experts();
  const ExpertInput rows{row_per, trial.put(input)};
  operations->project(routed.routing, rows, trial.put(factor), 0.75F, low);
  operations->add_factor_gradient(routed.routing, rows, trial.put(given_low), gradient);
  trial.compare("low rank", low, wanted_low);
  trial.compare("gradient", gradient, wanted_gradient);
}

}  // namespace

void check_expert_matmuls(Trial& trial, Depth depth) {
  check_expert_matmul(trial, {Quantization::nf4, DType::bf16, 64, 64, 16, {3}});
  if (depth == Depth::quick) return;
  // Empty experts at either end of a turn, tiles of every height, and an expert with several.
  const std::vector<int64_t> uneven{0, 128, 0, 0, 1, 65, 0, 33};
  check_expert_matmul(trial, {Quantization::nf4, DType::f32, 192, 128, 24, uneven});
  check_expert_matmul(trial, {Quantization::none, DType::f32, 192, 64, 8, uneven});
  // More steps than two batches of scales cover.
  check_expert_matmul(trial, {Quantization::nf4, DType::f16, 64, 1088, 0, {2, 5}});
  check_expert_matmul(trial, {Quantization::mxfp4, DType::u8, 1088, 64, 8, {2, 5}});
  check_expert_matmul(trial, {Quantization::mxfp4, DType::u8, 256, 576, 0, {0, 9}});
  check_expert_matmul(trial, {Quantization::int8, DType::bf16, 128, 320, 16, {7, 0, 2}});
  check_nan_in_experts(trial);
  check_expert_lora(trial, RowPer::token, 64, 24, {0, 300, 0, 1, 65});
  check_expert_lora(trial, RowPer::choice, 448, 8, {5, 0, 66});
}

}  // namespace pptrain
