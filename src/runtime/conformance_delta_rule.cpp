#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "decoded_passes.hpp"
#include "delta_rule_reference.hpp"
#include "packed_positions.hpp"

namespace pptrain {
namespace {

struct GateRange {
  const char* name;
  double beta_logits;  ///< lie within this of 0
  double decay_log;    ///< of the first head
  double step;         ///< to the next head's
};
constexpr GateRange usual_gates{"usual", 2, -4, 1.5};

std::string describe_case(const DeltaRuleShape& shape, const std::vector<int32_t>& lengths, const GateRange& range) {
  return fmt::format("delta rule {} tokens in {} sequences, {} + {} heads, {} gates",
                     std::reduce(lengths.begin(), lengths.end()), lengths.size(), shape.key_heads, shape.value_heads,
                     range.name);
}

DeltaRuleProblem random_problem(Trial& trial, const DeltaRuleShape& shape, const std::vector<int32_t>& lengths,
                                const GateRange& range) {
  trial.begin(describe_case(shape, lengths, range));
  const int64_t tokens = trial.tokens(std::reduce(lengths.begin(), lengths.end()));
  Matrix gates = trial.random(tokens, 2 * int64_t{shape.value_heads}, 2, DType::f32);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int head = 0; head < shape.value_heads; ++head)
      gates(token, head) = static_cast<float>(gates(token, head) * range.beta_logits / 2);
  }
  // A sequence's first read is its value times the product of one query and one key, and the norm divides by that. With
  // an epsilon as small as a model's, this would magnify that product's rounding without bound.
  constexpr float epsilon = 1e-4F;
  return {shape,
          packed_positions(lengths, tokens),
          trial.random(shape.qkv_width(), shape.taps, 1, DType::f32),
          {1, shape.value_heads,
           [&](int64_t, int64_t head) { return range.decay_log + static_cast<double>(head) * range.step; }},
          trial.random(1, shape.value_heads, 1, DType::f32),
          trial.random(1, shape.value_size, 1, DType::f32),
          epsilon,
          trial.random(tokens, shape.qkvz_width(), 2),
          gates,
          trial.random(tokens, shape.value_width())};
}

/// A problem on the device.
struct DeltaRuleTrial {
  DeltaRuleTrial(Trial& owner, const DeltaRuleProblem& problem) : trial(owner), tokens(problem.qkvz.rows) {
    const DeltaRuleShape& shape = problem.shape;
    const auto put_floats = [&](const Matrix& matrix) { return trial.put(matrix, DType::f32); };
    rule = {shape,
            {put_floats(problem.convolution), put_floats(problem.decay_log), put_floats(problem.decay_bias),
             put_floats(problem.head_norm), problem.epsilon},
            trial.put(problem.positions),
            trial.put(problem.qkvz),
            put_floats(problem.gates),
            trial.blank(tokens, shape.qkv_width()),
            trial.blank(1, tokens * shape.record_bytes(trial.precision), DType::u8),
            trial.blank(tokens, shape.value_width()),
            trial.blank(tokens, shape.value_width())};
    gradients = {trial.put(problem.output_gradient), trial.blank(tokens, shape.qkvz_width()),
                 trial.blank(tokens, problem.gates.columns), trial.blank(tokens, shape.qkv_width()),
                 trial.blank(1, tokens * shape.scratch_bytes(trial.precision), DType::u8)};
  }

  void train() const {
    operations->forward(rule, true);
    operations->backward(rule, gradients);
  }

  /// The output for the problem's first sequences, as generation runs them.
  Tensor decode(const DeltaRuleProblem& problem, const std::vector<int32_t>& lengths) const {
    const DeltaRuleShape& shape = rule.shape;
    const int64_t count = std::ssize(lengths);
    const DeltaRuleCache cache{
        {trial.blank(count * (shape.taps - 1), shape.qkv_width()), shape.taps - 1},
        trial.blank(count * shape.value_heads, int64_t{shape.key_size} * shape.value_size, DType::f32)};
    Matrix output(std::reduce(lengths.begin(), lengths.end()), shape.value_width());
    for (const DecodedPass& pass : decoded_passes(trial, lengths)) {
      const int64_t rows = pass.rows.count();
      const Tensor result = trial.blank(rows, output.columns);
      operations->decode({shape,
                          rule.weights,
                          pass.rows.positions,
                          trial.put(pass.pick(problem.qkvz)),
                          trial.put(pass.pick(problem.gates), DType::f32),
                          rule.qkv.top(rows),
                          {},
                          rule.read.top(rows),
                          result},
                         pass.rows, cache);
      const Matrix found = trial.get(result);
      for (int64_t row = 0; row < rows; ++row)
        std::copy_n(&found.values[row * found.columns], found.columns, &output(pass.tokens[row], 0));
    }
    return trial.put(output);
  }

  Trial& trial;
  int64_t tokens;
  std::unique_ptr<DeltaRuleOperations> operations = trial.backend.delta_rule();
  DeltaRule rule;
  DeltaRuleGradients gradients;
};

struct Columns {
  const char* name;
  int64_t first;
  int64_t count;
  double magnified = 1;  ///< how much of a rounding error arrives there
};

/// A rounding in a head's sums falls on all of its values, also on those that happen to be small. So an error is that
/// of a row's columns together, relative to their length plus the typical length.
double worst_row_error(const Matrix& got, const Matrix& wanted, const Columns& columns) {
  std::vector<double> errors(got.rows);
  std::vector<double> squares(got.rows);
  for (int64_t row = 0; row < got.rows; ++row) {
    for (int64_t column = columns.first; column < columns.first + columns.count; ++column) {
      errors[row] += std::pow(got(row, column) - wanted(row, column), 2);
      squares[row] += std::pow(wanted(row, column), 2);
    }
  }
  const double typical = std::sqrt(std::reduce(squares.begin(), squares.end()) / static_cast<double>(got.rows)) + 1e-30;
  double worst = 0;
  for (int64_t row = 0; row < got.rows; ++row) {
    const double error = std::sqrt(errors[row]) / (std::sqrt(squares[row]) + typical);
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

void check_rule(Trial& trial, const DeltaRuleShape& shape, const std::vector<int32_t>& lengths,
                const GateRange& range = usual_gates) {
  const DeltaRuleProblem problem = random_problem(trial, shape, lengths, range);
  const DeltaRuleSolution wanted = solve_delta_rule(problem);
  const DeltaRuleTrial device(trial, problem);
  const double bound = trial.precision == DType::f32 ? 1e-5 : 6 * 0x1p-8;
  const auto compare = [&](const Tensor& tensor, const Matrix& exact, std::initializer_list<Columns> parts) {
    const Matrix got = trial.get(tensor);
    for (const Columns& part : parts) {
      trial.comparisons.push_back({fmt::format("{}: {}", describe_case(shape, lengths, range), part.name),
                                   worst_row_error(got, exact, part), bound * part.magnified});
    }
  };
  device.train();
  compare(device.rule.output, wanted.output, {{"output", 0, shape.value_width()}});
  compare(device.gradients.qkvz, wanted.qkvz_gradient,
          {{"Q's gradient", 0, shape.key_width()},
           {"K's gradient", shape.key_width(), shape.key_width()},
           {"V's gradient", 2 * shape.key_width(), shape.value_width()},
           {"Z's gradient", shape.qkv_width(), shape.value_width()}});
  // A gate's gradient is one sum of terms that nearly cancel. The decay's is then multiplied by its rate, which shows
  // only in fp32.
  const double rate = trial.precision == DType::f32 ? std::exp(std::ranges::max(problem.decay_log.values)) : 0;
  compare(device.gradients.gates, wanted.gate_gradient,
          {{"beta's gradient", 0, shape.value_heads, 3},
           {"the decay's gradient", shape.value_heads, shape.value_heads, 3 * (1 + rate)}});
  // Token by token is slow, so a long sequence that stands alone is cut.
  compare(device.decode(problem, lengths.size() == 1 ? std::vector{std::min(lengths[0], 80)} : lengths), wanted.output,
          {{"decoded", 0, shape.value_width()}});
}

void check_without_backward(Trial& trial, const DeltaRuleShape& shape) {
  const DeltaRuleProblem problem = random_problem(trial, shape, {50, 78}, usual_gates);
  const DeltaRuleTrial trained(trial, problem);
  const DeltaRuleTrial evaluated(trial, problem);
  trained.operations->forward(trained.rule, true);
  evaluated.operations->forward(evaluated.rule, false);
  trial.compare_exactly("output without a backward pass", evaluated.rule.output, trial.get(trained.rule.output));
}

/// `column` says which gate of the first head. A NaN may spread to the rest of its chunk, so only its own token counts.
void check_nan_in_gate(Trial& trial, const DeltaRuleShape& shape, int64_t column, int64_t token) {
  DeltaRuleProblem problem = random_problem(trial, shape, {40, 88}, usual_gates);
  problem.gates(token, column) = NAN;
  const DeltaRuleTrial device(trial, problem);
  device.train();
  const auto expect_nan = [&](std::string_view what, const Tensor& tensor) {
    const bool is_nan = std::isnan(trial.get(tensor)(token, 0));
    trial.comparisons.push_back(
        {fmt::format("delta rule, NaN in gate {} of token {}: {}", column, token, what), is_nan ? 0 : INFINITY, 0});
  };
  expect_nan("output", device.rule.output);
  expect_nan("gradient", device.gradients.qkvz);
  if (token < 40) expect_nan("decoded", device.decode(problem, {static_cast<int32_t>(token) + 1}));
}

}  // namespace

void check_delta_rule(Trial& trial, Depth depth) {
  if (trial.precision == DType::f16) return;  // the rule has no kernels in fp16
  const auto heads = [](int keys, int values) {
    return DeltaRuleShape{keys, values, DeltaRuleShape::gpu_head_size, DeltaRuleShape::gpu_head_size,
                          DeltaRuleShape::gpu_taps};
  };
  check_rule(trial, heads(1, 1), {5, 70});
  if (depth == Depth::quick) return;
  // Restarts inside a chunk, just before, at and after its edge, and sooner than the convolution ends.
  check_rule(trial, heads(2, 4), {90, 1, 1, 2, 3, 30, 1, 64, 1, 63});
  check_rule(trial, heads(1, 3), {384}, {"slow", 2, -8, 2});
  check_rule(trial, heads(1, 2), {20, 236}, {"fast", 2, 1, 3});
  check_rule(trial, heads(1, 1), {128}, {"saturated", 60, -3, 0});
  check_without_backward(trial, heads(1, 1));
  check_nan_in_gate(trial, heads(1, 1), 0, 7);
  check_nan_in_gate(trial, heads(1, 1), 1, 7);
  check_nan_in_gate(trial, heads(1, 1), 1, 40);
  if (trial.backend.kind() == DeviceKind::cpu) check_rule(trial, {2, 6, 24, 40, 3}, {100, 2, 30});
}

}  // namespace pptrain
