#include <numeric>

#include "experts.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

struct RouterScores {
  RouterScores(const Router& router, const Tensor& all_logits, int64_t token) : logits(row_of(all_logits, token)) {
    if (!router.bias.empty()) logits += row_of(router.bias, 0);
    // Eigen's own exp need not pass a NaN on.
    const auto exponential = [](float x) { return std::exp(x); };
    if (router.sigmoid_scores) {
      scores = (1 + (-logits).unaryExpr(exponential)).inverse();
    } else {
      scores = (logits - logits.maxCoeff()).unaryExpr(exponential);
      scores /= scores.sum();
    }
  }

  /// What the chosen scores are divided by.
  float divisor(const Router& router, std::span<const int32_t> choices) const {
    float sum = 0;
    for (const int32_t expert : choices) sum += scores[expert];
    return router.normalizes ? sum + smallest_score_sum : 1;
  }

  Eigen::ArrayXf logits;
  Eigen::ArrayXf scores;
};

std::span<int32_t> choices_of(const Routing& routing, int64_t token) {
  return {routing.choices.row<int32_t>(token), static_cast<size_t>(routing.choices.columns)};
}

void choose_experts(const Eigen::ArrayXf& merits, std::span<int32_t> choices) {
  std::vector<int32_t> experts(merits.size());
  std::iota(experts.begin(), experts.end(), 0);
  std::ranges::partial_sort_copy(experts, choices, [&](int32_t a, int32_t b) {
    return std::pair(choice_key(merits[a]), b) > std::pair(choice_key(merits[b]), a);
  });
}

void sort_by_expert(const Routing& routing) {
  const int32_t* choices = routing.choices.row<int32_t>();
  std::vector<int32_t> next(routing.experts() + 1);
  for (int64_t i = 0; i < routing.rows(); ++i) ++next[choices[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, routing.first_rows.row<int32_t>());
  for (int64_t i = 0; i < routing.rows(); ++i) {
    const int32_t row = routing.choice_rows.row<int32_t>()[i] = next[choices[i]]++;
    routing.row_tokens.row<int32_t>()[row] = static_cast<int32_t>(i / routing.choices.columns);
    routing.row_experts.row<int32_t>()[row] = choices[i];
    routing.row_weights.row<float>()[row] = routing.choice_weights.row<float>()[i];
  }
}

}  // namespace

void CpuExperts::route(const Router& router, const Tensor& logits, Choices choices, const Routing& routing) {
  for_each_row(routing.tokens(), [&](int64_t token) {
    const RouterScores own(router, logits, token);
    const std::span<int32_t> chosen = choices_of(routing, token);
    if (choices == Choices::make)
      choose_experts(router.choice_bias.empty() ? own.logits : own.scores + row_of(router.choice_bias, 0), chosen);
    const float factor = router.scale / own.divisor(router, chosen);
    for (size_t i = 0; i < chosen.size(); ++i) {
      const float expert_scale = router.expert_scales.empty() ? 1 : router.expert_scales.row<float>()[chosen[i]];
      routing.choice_weights.row<float>(token)[i] = own.scores[chosen[i]] * factor * expert_scale;
    }
  });
  sort_by_expert(routing);
}

void CpuExperts::route_backward(const Router& router, const Tensor& logits, const Routing& routing,
                                const WeightGradients& gradients, const Tensor& logit_gradients) {
  for_each_row(routing.tokens(), [&](int64_t token) {
    const RouterScores own(router, logits, token);
    const std::span<const int32_t> choices = choices_of(routing, token);
    Row all = row_of(logit_gradients, token);
    all = 0;
    // The gradients of the weights' logarithms, in which all factors drop out, become those of the scores' logarithms.
    auto result = all.head(logits.columns);
    for (size_t i = 0; i < choices.size(); ++i) {
      float gradient = gradients.by_row.row<float>()[routing.choice_rows.row<int32_t>(token)[i]];
      if (!gradients.bias.empty())
        gradient += (row_of(gradients.bias, choices[i]) * row_of(gradients.sum, token)).sum();
      result[choices[i]] = gradient * routing.choice_weights.row<float>(token)[i];
    }
    const float sum = result.sum();
    if (router.normalizes) {
      const float divisor = own.divisor(router, choices);
      for (const int32_t expert : choices) result[expert] -= sum * own.scores[expert] / divisor;
    }
    if (router.sigmoid_scores) {
      result *= 1 - own.scores;
    } else if (!router.normalizes) {
      result -= sum * own.scores;
    }
  });
}

}  // namespace pptrain::cpu
