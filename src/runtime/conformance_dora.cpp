#include <fmt/format.h>

#include "trial.hpp"

namespace pptrain {
namespace {

void check_gains(Trial& trial, int64_t rows, int64_t columns) {
  trial.begin(fmt::format("DoRA's gains {} x {}", rows, columns));
  const auto put = [&](const Matrix& list) { return trial.put(list, DType::f32); };
  const Matrix left = trial.random(rows, columns);
  const Matrix right = trial.random(rows, columns);
  const Matrix magnitudes = trial.random(1, rows, 1, DType::f32);
  const Matrix inverses{1, rows, [&](int64_t, int64_t row) {
                          double squares = 0;
                          for (int64_t i = 0; i < columns; ++i) squares += std::pow(left(row, i) + right(row, i), 2);
                          return 1 / std::sqrt(squares);
                        }};
  const Gains gains{put(magnitudes), trial.blank(1, rows, DType::f32), trial.blank(1, rows, DType::f32)};
  trial.backend.find_gains(trial.put(left), trial.put(right), gains);
  trial.compare("inverse norms", gains.inverse_norms, inverses);
  trial.compare("factors", gains.factors,
                {1, rows, [&](int64_t, int64_t row) { return magnitudes(0, row) * inverses(0, row); }});

  const Matrix factors = trial.random(1, columns, 2, DType::f32);
  const Tensor amplified = trial.blank(rows, columns);
  trial.backend.amplify(trial.put(left), put(factors), amplified);
  trial.compare("amplified", amplified,
                {rows, columns, [&](int64_t row, int64_t i) { return left(row, i) * factors(0, i); }});

  Matrix wanted = trial.random(1, columns, 1, DType::f32);
  const Tensor sums = put(wanted);
  for (int64_t i = 0; i < rows * columns; ++i)
    wanted(0, i % columns) += left.values[i] * right.values[i] * factors(0, i % columns);
  trial.backend.add_column_dots(trial.put(left), trial.put(right), put(factors), sums);
  trial.compare("column dot products", sums, wanted);
}

}  // namespace

void check_magnitudes(Trial& trial, Depth depth) {
  check_gains(trial, 3, 40);
  if (depth == Depth::full) check_gains(trial, 131, 4200);
}

}  // namespace pptrain
