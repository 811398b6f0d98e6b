#include <fmt/format.h>

#include "trial.hpp"

namespace pptrain {
namespace {

void check_gather_and_scatter(Trial& trial, int64_t columns) {
  trial.begin(fmt::format("gather and scatter rows of {}", columns));
  const std::vector<int32_t> indices{4, -1, 0, 6, -1};
  const Matrix all = trial.random(7, columns);
  const Matrix wanted{std::ssize(indices), columns,
                      [&](int64_t row, int64_t column) { return indices[row] < 0 ? 0 : all(indices[row], column); }};
  const Tensor picked = trial.blank(wanted.rows, columns);
  trial.backend.gather_rows(trial.put(all), trial.put(indices), picked);
  trial.compare_exactly("gather", picked, wanted);

  const Matrix other = trial.random(all.rows, columns);
  const Tensor spread = trial.put(other);
  trial.backend.scatter_rows(picked, trial.put(indices), spread);
  trial.compare_exactly("scatter", spread, {all.rows, columns, [&](int64_t row, int64_t column) {
                                              return (row == 0 || row == 4 || row == 6 ? all : other)(row, column);
                                            }});
}

void check_cross_entropy(Trial& trial, int vocabulary, double size, float cap = 0) {
  trial.begin(fmt::format("cross entropy over {}", vocabulary));
  const std::vector<int32_t> labels{0, ignored_label, vocabulary - 1, trial.random_below(vocabulary)};
  const Matrix logits = trial.random(std::ssize(labels), round_up(vocabulary, 64), size);
  const Matrix capped{logits.rows, logits.columns, [&](int64_t row, int64_t token) {
                        return cap > 0 ? cap * std::tanh(logits(row, token) / cap) : logits(row, token);
                      }};
  const float scale = 0.125F;
  Matrix losses(1, logits.rows);
  Matrix gradient(logits.rows, logits.columns);
  for (int64_t row = 0; row < logits.rows; ++row) {
    if (labels[row] == ignored_label) continue;
    double sum = 0;
    for (int64_t token = 0; token < vocabulary; ++token) sum += std::exp(capped(row, token));
    for (int64_t token = 0; token < vocabulary; ++token)
      gradient(row, token) = scale * std::exp(capped(row, token)) / sum;
    gradient(row, labels[row]) -= scale;
    losses(0, row) = std::log(sum) - capped(row, labels[row]);
    for (int64_t token = 0; cap > 0 && token < vocabulary; ++token)
      gradient(row, token) *= 1 - std::pow(capped(row, token) / cap, 2);
  }
  const CrossEntropy loss{
      trial.put(logits), trial.put(labels), trial.blank(1, logits.rows, DType::f32), vocabulary, scale, cap};
  trial.backend.cross_entropy(loss);
  trial.compare("losses", loss.losses, losses);
  trial.compare("gradient", loss.logits, gradient, 2);
}

void check_accumulate(Trial& trial, int64_t count) {
  trial.begin(fmt::format("accumulate {}", count));
  const Matrix values = trial.random(1, count, 1, DType::f32);
  for (const int power : {1, 2}) {
    Matrix wanted = trial.random(1, 1, 1, DType::f64);
    const Tensor total = trial.put(wanted, DType::f64);
    for (const double value : values.values) wanted(0, 0) += std::pow(value, power);
    trial.backend.accumulate(trial.put(values, DType::f32), power == 1 ? Summand::values : Summand::squares, total);
    trial.compare(power == 1 ? "values" : "squares", total, wanted);
  }
}

void check_update(Trial& trial, int64_t count) {
  trial.begin(fmt::format("AdamW on {}", count));
  const auto random = [&] { return trial.random(1, count, 1, DType::f32); };
  const auto put = [&](const Matrix& matrix) { return trial.put(matrix, DType::f32); };
  Matrix weights = random();
  const Matrix gradients = random();
  Matrix means = random();
  Matrix variances = random();
  for (double& variance : variances.values) variance = std::abs(variance);
  TrainedState state{put(weights), put(gradients), put(means), put(variances), {}};
  state.working = trial.precision == DType::f32 ? state.master : trial.blank(1, count);
  trial.backend.update(state, {.gradient_scale = 0.5F,
                               .decay = 0.875F,
                               .mean_rate = 0.25F,
                               .variance_rate = 0.125F,
                               .step_size = 0.0625F,
                               .deviation_bias = 0.75F,
                               .epsilon = 0.03125F});
  for (int64_t i = 0; i < count; ++i) {
    means(0, i) = 0.75 * means(0, i) + 0.25 * 0.5 * gradients(0, i);
    variances(0, i) = 0.875 * variances(0, i) + 0.125 * std::pow(0.5 * gradients(0, i), 2);
    weights(0, i) = 0.875 * weights(0, i) - 0.0625 * means(0, i) / (std::sqrt(variances(0, i)) / 0.75 + 0.03125);
  }
  trial.compare("master", state.master, weights);
  trial.compare("working", state.working, weights);
  trial.compare("mean", state.mean, means);
  trial.compare("variance", state.variance, variances);
  trial.compare_exactly("cleared gradient", state.gradient, {1, count});
}

}  // namespace

void check_loss_and_optimizer(Trial& trial, Depth depth) {
  check_gather_and_scatter(trial, 72);
  check_cross_entropy(trial, 301, 4);
  check_accumulate(trial, 1001);
  check_update(trial, 2056);
  if (depth == Depth::quick) return;
  check_gather_and_scatter(trial, 4104);
  check_cross_entropy(trial, 3, 1);
  check_cross_entropy(trial, 500, 4, 3);
  check_cross_entropy(trial, 32001, 100);
  check_accumulate(trial, 1);
  check_accumulate(trial, 600'001);
  check_update(trial, 8);
}

}  // namespace pptrain
