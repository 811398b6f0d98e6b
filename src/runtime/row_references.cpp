#include "row_references.hpp"

#include <fmt/format.h>

#include <numeric>

namespace pptrain {

RandomDropout::RandomDropout(Trial& trial, int64_t rows, int64_t columns) : keys(rows) {
  for (int32_t& key : keys) key = trial.random_below(int64_t{1} << 32);
  context = {trial.put(keys), trial.blank(rows, columns)};
}

Matrix RandomDropout::apply(const DropoutMask& mask, const Matrix& values) const {
  return {values.rows, values.columns, [&](int64_t row, int64_t column) {
            const uint64_t drawn = mask.draw(keys[row], column / DropoutMask::group);
            return mask.keeps(drawn, static_cast<int>(column % DropoutMask::group)) ? values(row, column) : 0;
          }};
}

DropoutMask random_mask(Trial& trial) { return {random_key(trial.random_below(1000), "mask"), 0.3F}; }

EpilogueCase awkward_epilogue(int64_t columns) {
  const int64_t third = round_up(columns / 3, 8);
  EpilogueCase shape{{{40, 0, columns, true}}, true};
  if (third < columns) shape.deltas.push_back({8, third, std::min(third, columns - third)});
  shape.deltas.push_back({16, columns - 8, 8});
  return shape;
}

EpilogueCase forward_epilogue(int64_t columns) {
  EpilogueCase shape{{{16, 0, std::min<int64_t>(columns, strip_width)}}};
  if (columns > strip_width) shape.deltas.push_back({8, columns - strip_width, strip_width});
  return shape;
}

EpilogueCase backward_epilogue(int64_t columns, const std::vector<int64_t>& ranks, bool masked) {
  EpilogueCase shape{.deltas = {}, .has_gradients = true};
  for (const int64_t rank : masked ? ranks : std::vector{std::reduce(ranks.begin(), ranks.end())})
    shape.deltas.push_back({rank, 0, columns, masked});
  return shape;
}

RandomEpilogue::RandomEpilogue(Trial& trial, int64_t rows, int64_t columns, const EpilogueCase& shape, double size)
    : result(rows, columns), dropout_(trial, rows, columns) {
  const Matrix accumulators{rows, columns, [&](int64_t, int64_t) { return trial.random_below(2'000'001) - 1'000'000; }};
  const Matrix row_absmax = trial.random(1, rows, 1, DType::f32);
  const Matrix column_absmax = trial.random(1, columns, size, DType::f32);
  const Matrix bias = trial.random(1, columns, shape.has_bias ? 1 : 0, DType::f32);
  epilogue = {trial.blank(rows, columns),
              trial.put(accumulators, DType::i32),
              trial.put(row_absmax, DType::f32),
              trial.put(column_absmax, DType::f32),
              0x1p-19F,
              shape.has_bias ? trial.put(bias, DType::f32) : Tensor{}};
  epilogue.dropout = dropout_.context;
  result = {rows, columns, [&](int64_t row, int64_t column) {
              return accumulators(row, column) * epilogue.unit * row_absmax(0, row) * column_absmax(0, column) +
                     bias(0, column);
            }};
  for (const auto& [rank, first, count, masked] : shape.deltas) {
    // A GPU rounds the sum of the deltas to 16 bits, as PEFT does. These few levels pass that unchanged.
    const Matrix low{rows, rank, [&](int64_t, int64_t) { return trial.random_below(3) - 1; }};
    const Matrix factor{count, rank, [&](int64_t, int64_t) { return (trial.random_below(5) - 2) / 8.0; }};
    const Matrix gradient = trial.random(count, rank, 1, DType::f32);
    const DropoutMask mask = masked ? random_mask(trial) : DropoutMask{};
    epilogue.deltas.push_back({trial.put(low), trial.put(factor), first, mask,
                               shape.has_gradients ? trial.put(gradient, DType::f32) : Tensor{}});
    lows_and_gradients_.emplace_back(low, gradient);
    const Matrix delta = dropout_.apply(mask, matmul_of(low, transposed(factor), 1, {rows, count}));
    for (int64_t i = 0; i < rows * count; ++i) result(i / count, first + i % count) += delta.values[i];
  }
}

void RandomEpilogue::check_gradients(Trial& trial, const Matrix& forward_input) const {
  for (size_t i = 0; epilogue.has_factor_gradients() && i < epilogue.deltas.size(); ++i) {
    const auto& [low, before] = lows_and_gradients_[i];
    trial.compare_in_precision(
        "A's gradient", epilogue.deltas[i].factor_gradient,
        matmul_of(transposed(dropout_.apply(epilogue.deltas[i].mask, forward_input)), low, 1, before), 6);
  }
}

Matrix sum_of(const Matrix& a, const Matrix& b) {
  return {a.rows, a.columns, [&](int64_t row, int64_t column) { return a(row, column) + b(row, column); }};
}

Matrix row_dots(const Matrix& a, const Matrix& b) {
  return {1, a.rows, [&](int64_t, int64_t row) {
            double sum = 0;
            for (int64_t column = 0; column < a.columns; ++column) sum += a(row, column) * b(row, column);
            return sum;
          }};
}

NormReference::NormReference(const Matrix& input, Matrix weights, bool centered, int64_t period)
    : input_(input),
      weights_(std::move(weights)),
      centered_(centered),
      period_(period),
      centred_(centred(input)),
      variance_(row_dots(centred_, centred_)) {
  for (double& value : variance_.values) value = value / static_cast<double>(input.columns) + epsilon;
}

Matrix NormReference::centred(const Matrix& values) const {
  const double share = centered_ ? 1 / static_cast<double>(values.columns) : 0;
  const Matrix means = row_dots(values, {values.rows, values.columns, [&](int64_t, int64_t) { return share; }});
  return {values.rows, values.columns,
          [&](int64_t row, int64_t column) { return values(row, column) - means(0, row); }};
}

Matrix NormReference::inverse_rms() const {
  return {1, input_.rows, [&](int64_t, int64_t row) { return 1 / std::sqrt(variance_(0, row)); }};
}

Matrix NormReference::forward() const {
  return {input_.rows, input_.columns, [&](int64_t row, int64_t column) {
            return passes(row) ? input_(row, column)
                               : centred_(row, column) / std::sqrt(variance_(0, row)) * weight(row, column);
          }};
}

Matrix NormReference::backward(const Matrix& incoming) const {
  const Matrix weighted = centred({input_.rows, input_.columns, [&](int64_t row, int64_t column) {
                                     return incoming(row, column) * weight(row, column);
                                   }});
  const Matrix overlap = row_dots(weighted, centred_);
  return {input_.rows, input_.columns, [&](int64_t row, int64_t column) {
            const double along = overlap(0, row) / static_cast<double>(input_.columns) / variance_(0, row);
            return passes(row) ? incoming(row, column)
                               : (weighted(row, column) - centred_(row, column) * along) / std::sqrt(variance_(0, row));
          }};
}

bool folds(const Trial& trial, int64_t columns) {
  return can_fold({{nullptr, DType::f32, 1, columns, columns}}, trial.precision, 0);
}

MatmulInput int8_input(Trial& trial, const Tensor& values) {
  return {values, values.columns % block_size == 0 ? trial.blank(1, values.rows, DType::f32) : Tensor{}};
}

MatmulInput int8_gradient(Trial& trial, const Tensor& values, const Tensor& forward_result) {
  MatmulInput input = int8_input(trial, values);
  if (input.absmax.empty() || !folds(trial, strip_width)) return input;
  input.dots = trial.blank(1, values.rows, DType::f32);
  input.forward_result = forward_result;
  return input;
}

void check_measured(Trial& trial, std::string_view what, const MatmulInput& written) {
  if (written.absmax.empty()) return;
  const auto list = [&] { return trial.blank(1, written.values.rows, DType::f32); };
  const MatmulInput again{written.values, list(), written.folded_norm, written.inverse_rms.empty() ? Tensor{} : list()};
  trial.backend.measure_input(again);
  const auto codes_of = [&](const MatmulInput& input) {
    const Tensor codes = trial.blank(input.values.rows, input.values.columns, DType::i8);
    trial.backend.prepare_input(input, {.codes = codes, .saved_inverse_rms = list()});
    return codes;
  };
  trial.compare_exactly(fmt::format("{} codes", what), codes_of(written), trial.get(codes_of(again)));
  trial.compare_exactly(fmt::format("{} scales", what), written.absmax, trial.get(again.absmax));
}

}  // namespace pptrain
