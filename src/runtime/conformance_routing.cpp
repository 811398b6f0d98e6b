#include <fmt/format.h>

#include <bit>
#include <numeric>
#include <utility>

#include "experts_trial.hpp"

namespace pptrain {
namespace {

/// A router in double precision. A list that it lacks is neutral here.
struct PlainRouter {
  std::vector<double> scores(const Matrix& logits, int64_t token) const {
    std::vector<double> all(logits.columns);
    for (int64_t e = 0; e < logits.columns; ++e) all[e] = std::exp(logits(token, e) + bias(0, e));
    const double sum = std::accumulate(all.begin(), all.end(), 0.0);
    for (double& score : all) score /= form.sigmoid_scores ? 1 + score : sum;
    return all;
  }

  Matrix choices(const Matrix& logits, int64_t chosen) const {
    Matrix found(logits.rows, chosen);
    for (int64_t token = 0; token < logits.rows; ++token) {
      const std::vector<double> own = scores(logits, token);
      std::vector<int64_t> order(own.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(), [&](int64_t e) { return own[e] + choice_bias(0, e); });
      for (int64_t i = 0; i < chosen; ++i) found(token, i) = static_cast<double>(order[i]);
    }
    return found;
  }

  std::vector<double> weights(const Matrix& logits, const Matrix& chosen, int64_t token) const {
    const std::vector<double> own = scores(logits, token);
    std::vector<double> found(chosen.columns);
    double sum = 0;
    for (int64_t i = 0; i < chosen.columns; ++i) {
      const auto expert = static_cast<int64_t>(chosen(token, i));
      found[i] = own[expert] * form.scale * expert_scales(0, expert);
      sum += own[expert];
    }
    for (double& weight : found) weight /= form.normalizes ? sum : 1;
    return found;
  }

  Matrix all_weights(const Matrix& logits, const Matrix& chosen) const {
    return {chosen.rows, chosen.columns, [&](int64_t token, int64_t i) { return weights(logits, chosen, token)[i]; }};
  }

  Router form;
  Matrix bias;
  Matrix choice_bias;
  Matrix expert_scales;
};

PlainRouter random_router(Trial& trial, Router form, int64_t experts, bool with_lists) {
  if (!with_lists) return {form, {1, experts}, {1, experts}, {1, experts, [](int64_t, int64_t) { return 1.0; }}};
  const Matrix bias = trial.random(1, experts, 1, DType::f32);
  const Matrix choice_bias = trial.random(1, experts, 0.3, DType::f32);
  const Matrix expert_scales = trial.random(1, experts, 2, DType::f32);
  form.bias = trial.put(bias, DType::f32);
  form.choice_bias = trial.put(choice_bias, DType::f32);
  form.expert_scales = trial.put(expert_scales, DType::f32);
  return {form, bias, choice_bias, expert_scales};
}

/// A dense list of i32 or f32, as a tensor that the trial can compare.
Tensor comparable(Trial& trial, const Tensor& list) {
  std::vector<int32_t> words(list.count());
  trial.backend.download(list, words.data());
  return trial.put(
      {1, list.count(),
       [&](int64_t, int64_t i) { return list.type == DType::f32 ? double{std::bit_cast<float>(words[i])} : words[i]; }},
      DType::f32);
}

void compare_routing(Trial& trial, const RoutedTokens& wanted) {
  const Routing& routing = wanted.routing;
  const auto by_row = [&](const auto& field) {
    return Matrix(1, wanted.count(), [&](int64_t, int64_t row) { return wanted.rows[row].*field; });
  };
  trial.compare_exactly("tokens", comparable(trial, routing.row_tokens), by_row(&RoutedTokens::Row::token));
  trial.compare_exactly("experts", comparable(trial, routing.row_experts), by_row(&RoutedTokens::Row::expert));
  trial.compare("weights", comparable(trial, routing.row_weights), by_row(&RoutedTokens::Row::weight));
  Matrix rows(1, wanted.count());
  for (int64_t row = 0; row < wanted.count(); ++row)
    rows(0, wanted.rows[row].token * routing.choices.columns + wanted.rows[row].choice) = static_cast<double>(row);
  trial.compare_exactly("rows", comparable(trial, routing.choice_rows), rows);
}

/// Against differences of the sum of each weight times its gradient.
void check_route_backward(Trial& trial, const PlainRouter& router, Matrix logits, const Matrix& choices,
                          const RoutedTokens& routed) {
  constexpr int64_t hidden = 264;
  const Matrix by_row = trial.random(1, routed.count(), 1, DType::f32);
  const Matrix bias = trial.random(logits.columns, hidden, router.form.bias.empty() ? 0 : 0.1, DType::f32);
  const Matrix sum_gradient = trial.random(logits.rows, hidden);
  Matrix gradients(choices.rows, choices.columns);
  for (int64_t row = 0; row < routed.count(); ++row) {
    const RoutedTokens::Row& own = routed.rows[row];
    double& gradient = gradients(own.token, own.choice) = by_row(0, row);
    for (int64_t i = 0; i < hidden; ++i) gradient += bias(own.expert, i) * sum_gradient(own.token, i);
  }
  const Tensor got = trial.blank(logits.rows, round_up(logits.columns + 1, 8));
  trial.backend.experts()->route_backward(
      router.form, trial.put(logits, DType::f32), routed.routing,
      {trial.put(by_row, DType::f32), router.form.bias.empty() ? Tensor{} : trial.put(bias, DType::f32),
       trial.put(sum_gradient)},
      got);
  const auto objective = [&](int64_t token, int64_t expert, double shift) {
    const double logit = std::exchange(logits(token, expert), logits(token, expert) + shift);
    const std::vector<double> weights = router.weights(logits, choices, token);
    logits(token, expert) = logit;
    return std::inner_product(weights.begin(), weights.end(), &gradients(token, 0), 0.0);
  };
  const Matrix wanted{
      got.rows, got.columns, [&](int64_t token, int64_t expert) {
        return expert < logits.columns ? (objective(token, expert, 1e-5) - objective(token, expert, -1e-5)) / 2e-5 : 0;
      }};
  trial.compare("backward", got, wanted, 2);
}

void check_router(Trial& trial, const Router& form, bool with_lists, int64_t tokens, int64_t chosen, int64_t experts) {
  trial.begin(fmt::format("routing to {} of {} experts", chosen, experts));
  const PlainRouter router = random_router(trial, form, experts, with_lists);
  Matrix logits = trial.random(tokens, experts, 3, DType::f32);
  std::fill_n(logits.values.begin(), experts, 0);  // without lists, a tie of all
  const Matrix choices = router.choices(logits, chosen);
  const RoutedTokens routed(trial, choices, router.all_weights(logits, choices), experts);
  trial.backend.experts()->route(router.form, trial.put(logits, DType::f32), Choices::make, routed.routing);
  compare_routing(trial, routed);
  check_route_backward(trial, router, logits, choices, routed);

  const Matrix other_logits = trial.random(tokens, experts, 3, DType::f32);
  const RoutedTokens kept(trial, choices, router.all_weights(other_logits, choices), experts);
  trial.backend.copy(routed.routing.choices, kept.routing.choices);
  trial.backend.experts()->route(router.form, trial.put(other_logits, DType::f32), Choices::keep, kept.routing);
  compare_routing(trial, kept);
}

void check_nan_logit(Trial& trial, const Router& form) {
  trial.begin("routing a NaN");
  constexpr int64_t tokens = 5;
  constexpr int64_t hidden = 64;
  Matrix logits = trial.random(tokens, 37, 3, DType::f32);
  logits(1, 35) = NAN;
  std::fill_n(&logits(3, 0), logits.columns, -NAN);
  const RoutedTokens routed(trial, {tokens, 3}, {tokens, 3}, logits.columns);
  const std::unique_ptr<ExpertOperations> operations = trial.backend.experts();
  operations->route(form, trial.put(logits, DType::f32), Choices::make, routed.routing);
  const Tensor gated = trial.blank(routed.count(), hidden);
  const Tensor sum = trial.blank(tokens, hidden);
  operations->gate(routed.routing, {}, trial.put(trial.random(routed.count(), 2 * hidden)), {RowPer::choice, gated});
  operations->combine(routed.routing, {gated}, sum);
  compare_nan_rows(trial, "sum", sum, [](int64_t token) { return token == 1 || token == 3; });
}

}  // namespace

RoutedTokens::RoutedTokens(Trial& trial, const Matrix& choices, const Matrix& weights, int64_t experts)
    : routing(trial.blank(1, std::ssize(choices.values), DType::i32).reshaped(choices.rows, choices.columns),
              trial.blank(1, Routing::size_for(choices.rows, choices.columns, experts), DType::i32), experts) {
  for (int64_t token = 0; token < choices.rows; ++token) {
    for (int64_t i = 0; i < choices.columns; ++i)
      rows.push_back({token, i, static_cast<int64_t>(choices(token, i)), weights(token, i)});
  }
  std::ranges::stable_sort(rows, {}, &Row::expert);
}

RoutedTokens route_with_counts(Trial& trial, const std::vector<int64_t>& counts) {
  const int64_t last = std::ssize(counts);
  std::vector<int64_t> others;
  for (int64_t expert = 0; expert < last; ++expert) others.insert(others.end(), counts[expert], expert);
  const int64_t tokens = std::ssize(others);
  for (int64_t token = 1; token < tokens; ++token) std::swap(others[token], others[trial.random_below(token + 1)]);
  Matrix logits(tokens, last + 1);
  for (int64_t token = 0; token < tokens; ++token) {
    logits(token, last) = 2 + trial.random_below(8) / 8.0;
    logits(token, others[token]) = 1;
  }
  const PlainRouter router = random_router(trial, {}, last + 1, false);
  const Matrix choices = router.choices(logits, 2);
  RoutedTokens routed(trial, choices, router.all_weights(logits, choices), last + 1);
  trial.backend.experts()->route({}, trial.put(logits, DType::f32), Choices::make, routed.routing);
  return routed;
}

void compare_nan_rows(Trial& trial, std::string_view what, const Tensor& got,
                      const std::function<bool(int64_t)>& poisoned) {
  const Matrix values = trial.get(got);
  const Matrix found{1, got.rows, [&](int64_t, int64_t row) {
                       return std::ranges::any_of(std::span(values.values).subspan(row * got.columns, got.columns),
                                                  [](double value) { return std::isnan(value); });
                     }};
  trial.compare_exactly(what, trial.put(found, DType::f32),
                        {1, got.rows, [&](int64_t, int64_t row) { return poisoned(row); }});
}

void check_routing(Trial& trial) {
  check_router(trial, {}, false, 301, 8, 40);
  check_router(trial, {.normalizes = false}, false, 9, 1, 3);
  check_router(trial, {.normalizes = false, .scale = 0.5F}, true, 9, 4, 4);
  check_router(trial, {.sigmoid_scores = true, .scale = 2.5F}, true, 33, 3, 7);
  check_router(trial, {.sigmoid_scores = true, .normalizes = false}, false, 5, most_chosen_experts, 35);
  check_nan_logit(trial, {});
  check_nan_logit(trial, {.sigmoid_scores = true});
}

}  // namespace pptrain
