#include <fmt/format.h>

#include "experts_trial.hpp"

namespace pptrain {
namespace {

double plain_logistic(double x) { return 1 / (1 + std::exp(-x)); }

double plain_expert_gate(const ExpertGate& form, double gate, double up) {
  gate = std::min<double>(gate, form.limit);
  return gate * plain_logistic(gate * (form.activation.linear + form.activation.cubic * gate * gate)) *
         (std::clamp<double>(up, -form.limit, form.limit) + form.up_offset);
}

ExpertInput with_codes(Trial& trial, const Tensor& values) {
  return {RowPer::choice, values, trial.blank(values.rows, values.columns, DType::i8),
          trial.blank(1, values.rows, DType::f32)};
}

/// With the codes of a separate quantization, which the checks of the matmuls cover.
void compare_expert_codes(Trial& trial, const std::string& what, const ExpertInput& written) {
  const ExpertInput again = with_codes(trial, written.values);
  trial.backend.experts()->quantize(again);
  trial.compare_exactly(what + "'s codes", written.codes, trial.get(again.codes));
  trial.compare_exactly(what + "'s absmax", written.absmax, trial.get(again.absmax));
}

void check_expert_gate(Trial& trial, ExpertGate form, int64_t width, bool has_bias) {
  trial.begin(fmt::format("expert gates of {}", width));
  const RoutedTokens routed = route_with_counts(trial, {2, 0, 3});
  Matrix stored = trial.random(routed.count(), 2 * width, 4);
  const Matrix bias = trial.random(routed.routing.experts(), 2 * width, has_bias ? 1 : 0, DType::f32);
  const Matrix incoming = trial.random(routed.count(), width);
  if (has_bias) form.bias = trial.put(bias, DType::f32);
  const auto result_at = [&](int64_t row, int64_t column, double gate_shift, double up_shift) {
    const auto biased = [&](int64_t i) { return stored(row, i) + bias(routed.rows[row].expert, i); };
    return plain_expert_gate(form, biased(column) + gate_shift, biased(width + column) + up_shift);
  };
  Matrix output(routed.count(), width);
  Matrix gradient(routed.count(), 2 * width);
  Matrix weight_gradients(1, routed.count());
  for (int64_t i = 0; i < routed.count() * width; ++i) {
    constexpr double shift = 1e-8;
    const auto [row, column] = std::div(i, width);
    const double value = result_at(row, column, 0, 0);
    const double passed = incoming(row, column) * routed.rows[row].weight / shift;
    output(row, column) = value * routed.rows[row].weight;
    gradient(row, column) = passed * (result_at(row, column, shift, 0) - value);
    gradient(row, width + column) = passed * (result_at(row, column, 0, shift) - value);
    weight_gradients(0, row) += incoming(row, column) * value;
  }
  const std::unique_ptr<ExpertOperations> operations = trial.backend.experts();
  const ExpertInput gate_up = with_codes(trial, trial.put(stored));
  const ExpertInput gated = with_codes(trial, trial.blank(routed.count(), width));
  const Tensor by_row = trial.blank(1, routed.count(), DType::f32);
  operations->gate(routed.routing, form, gate_up.values, gated);
  operations->gate_backward(routed.routing, form, trial.put(incoming), gate_up, by_row);
  trial.compare("forward", gated.values, output);
  trial.compare("backward", gate_up.values, gradient);
  trial.compare("weights' gradient", by_row, weight_gradients);
  compare_expert_codes(trial, "result", gated);
  compare_expert_codes(trial, "gradient", gate_up);

  stored(2, 5) = stored(4, width + 5) = NAN;
  operations->gate(routed.routing, form, trial.put(stored), gated);
  compare_nan_rows(trial, "NaN", gated.values, [](int64_t row) { return row == 2 || row == 4; });
}

void check_combination(Trial& trial, int64_t columns) {
  trial.begin("sums of experts");
  const RoutedTokens routed = route_with_counts(trial, {4, 0, 3});
  const int64_t tokens = routed.routing.tokens();
  const Matrix rows = trial.random(routed.count(), columns);
  const Matrix bias = trial.random(routed.routing.experts(), columns, 1, DType::f32);
  const Matrix residual = trial.random(tokens, columns);
  const Matrix shared = trial.random(tokens, columns);
  const Matrix logits = trial.random(tokens, 1, 3, DType::f32);
  const auto share = [&](int64_t token) { return plain_logistic(logits(token, 0)); };
  Matrix plain(tokens, columns);
  Matrix full{tokens, columns,
              [&](int64_t token, int64_t i) { return residual(token, i) + share(token) * shared(token, i); }};
  for (int64_t i = 0; i < routed.count() * columns; ++i) {
    const RoutedTokens::Row& own = routed.rows[i / columns];
    plain(own.token, i % columns) += rows.values[i];
    full(own.token, i % columns) += rows.values[i] + own.weight * bias(own.expert, i % columns);
  }
  const std::unique_ptr<ExpertOperations> operations = trial.backend.experts();
  const Tensor sum = trial.blank(tokens, columns);
  operations->combine(routed.routing, {trial.put(rows)}, sum);
  trial.compare("of the rows", sum, plain);
  const Tensor in_place = trial.put(residual);
  const GatedResult gated{trial.put(shared), trial.put(logits, DType::f32)};
  operations->combine(routed.routing, {trial.put(rows), trial.put(bias, DType::f32), in_place, gated}, in_place);
  trial.compare("with all summands", in_place, full);

  const Matrix incoming = trial.random(tokens, columns);
  const Tensor logit_gradients = trial.blank(tokens, 1);
  operations->shared_gate_backward(gated, trial.put(incoming), logit_gradients);
  trial.compare("shared result's gradient", gated.values,
                {tokens, columns, [&](int64_t token, int64_t i) { return share(token) * incoming(token, i); }});
  trial.compare("shared logit's gradient", logit_gradients, {tokens, 1, [&](int64_t token, int64_t) {
                                                               double dot = 0;
                                                               for (int64_t i = 0; i < columns; ++i)
                                                                 dot += incoming(token, i) * shared(token, i);
                                                               return dot * share(token) * (1 - share(token));
                                                             }});
}

}  // namespace

void check_experts(Trial& trial, Depth depth) {
  if (trial.precision == DType::f16) return;  // models with experts are refused in it
  check_expert_matmuls(trial, depth);
  if (depth == Depth::quick) return;
  check_routing(trial);
  check_expert_gate(trial, {gelu_tanh}, 704, false);
  check_expert_gate(trial, {{1.702F, 0}, 2.5F, 1}, 64, true);
  check_combination(trial, 320);
}

}  // namespace pptrain
