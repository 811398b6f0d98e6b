#include "delta_rule_reference.hpp"

#include <algorithm>
#include <numeric>

namespace pptrain {
namespace {

using Numbers = std::span<double>;

double sigmoid_of(double x) { return 1 / (1 + std::exp(-x)); }
double slope_of_silu(double x) { return sigmoid_of(x) * (1 + x * sigmoid_of(-x)); }
double dot_of(Numbers a, Numbers b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }
void add_multiple(Numbers sum, double factor, Numbers terms) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * terms[i];
}

/// Divides by sqrt(share * sum of squares + epsilon).
struct LengthNorm {
  double share;
  double epsilon;

  double factor(Numbers input) const { return 1 / std::sqrt(share * dot_of(input, input) + epsilon); }
  /// In place.
  void backward(Numbers input, Numbers gradient) const {
    const double scale = factor(input);
    add_multiple(gradient, -share * scale * scale * dot_of(input, gradient), input);
    for (double& value : gradient) value *= scale;
  }
};

class DeltaRuleSolver {
 public:
  explicit DeltaRuleSolver(const DeltaRuleProblem& problem) : given_(problem), shape_(problem.shape) {}

  DeltaRuleSolution solve() && {
    for_each_tap([&](int64_t token, int64_t from, int64_t channel, double weight) {
      convolved_(token, channel) += weight * given_.qkvz(from, channel);
    });
    std::ranges::transform(convolved_.values, activated_.values.begin(), [](double x) { return x * sigmoid_of(x); });
    qkv_ = activated_;
    for_each_query_and_key([&](int64_t token, int64_t head) {
      const double factor = l2_norm_.factor(key_head(activated_, token, head));
      for (double& value : key_head(qkv_, token, head)) value *= factor;
    });
    for (int64_t head = 0; head < shape_.value_heads; ++head) {
      for (int64_t column = 0; column < shape_.value_size; ++column) run_column(head, column, false);
      for (int64_t token = 0; token < tokens_; ++token) gate(token, head);
      for (int64_t column = 0; column < shape_.value_size; ++column) run_column(head, column, true);
    }
    for_each_query_and_key([&](int64_t token, int64_t head) {
      l2_norm_.backward(key_head(activated_, token, head), key_head(qkv_gradient_, token, head));
    });
    for (size_t i = 0; i < convolved_.values.size(); ++i)
      qkv_gradient_.values[i] *= slope_of_silu(convolved_.values[i]);
    for_each_tap([&](int64_t token, int64_t from, int64_t channel, double weight) {
      solution_.qkvz_gradient(from, channel) += weight * qkv_gradient_(token, channel);
    });
    return std::move(solution_);
  }

 private:
  template <class Body>
  void for_each_tap(const Body& body) const {
    for (int64_t token = 0; token < tokens_; ++token) {
      for (int64_t back = 0; back <= std::min(shape_.taps - 1, given_.positions[token]); ++back) {
        for (int64_t channel = 0; channel < shape_.qkv_width(); ++channel) {
          body(token, token - back, channel, given_.convolution(channel, shape_.taps - 1 - back));
        }
      }
    }
  }
  template <class Body>
  void for_each_query_and_key(const Body& body) const {
    for (int64_t token = 0; token < tokens_; ++token) {
      for (int head = 0; head < 2 * shape_.key_heads; ++head) body(token, head);
    }
  }
  Numbers key_head(Matrix& matrix, int64_t token, int64_t head) const {
    return {&matrix(token, head * shape_.key_size), static_cast<size_t>(shape_.key_size)};
  }

  /// Forward and backward.
  void gate(int64_t token, int64_t head) {
    const int64_t first = head * shape_.value_size;
    const Numbers read(&read_(token, first), shape_.value_size);
    const Numbers gradient(&read_gradient_(token, first), shape_.value_size);
    const LengthNorm norm{1.0 / shape_.value_size, given_.epsilon};
    const double factor = norm.factor(read);
    for (int64_t i = 0; i < shape_.value_size; ++i) {
      const double z = given_.qkvz(token, shape_.qkv_width() + first + i);
      const double weighted = given_.output_gradient(token, first + i) * given_.head_norm(0, i);
      solution_.output(token, first + i) = read[i] * factor * given_.head_norm(0, i) * z * sigmoid_of(z);
      solution_.qkvz_gradient(token, shape_.qkv_width() + first + i) = weighted * read[i] * factor * slope_of_silu(z);
      gradient[i] = weighted * z * sigmoid_of(z);
    }
    norm.backward(read, gradient);
  }

  /// The columns of a state do not affect each other, so only one's history is kept.
  void run_column(int64_t head, int64_t column, bool with_gradients) {
    const int64_t queries = head / shape_.group();
    const int64_t keys = shape_.key_heads + queries;
    const int64_t own = head * shape_.value_size + column;
    const int64_t value = 2 * shape_.key_width() + own;
    const double scale = 1 / std::sqrt(shape_.key_size);
    std::vector<double> state(shape_.key_size);
    for (int64_t token = 0; token < tokens_; ++token) {
      const double decay = decays_(token, head);
      for (double& entry : state) entry *= decay;
      std::ranges::copy(state, &decayed_(token, 0));
      errors_[token] = qkv_(token, value) - dot_of(state, key_head(qkv_, token, keys));
      add_multiple(state, betas_(token, head) * errors_[token], key_head(qkv_, token, keys));
      read_(token, own) = scale * dot_of(state, key_head(qkv_, token, queries));
    }
    std::vector<double> gradient(shape_.key_size);
    for (int64_t token = tokens_ - 1; with_gradients && token >= 0; --token) {
      const Numbers key = key_head(qkv_, token, keys);
      const Numbers decayed = key_head(decayed_, token, 0);
      const double beta = betas_(token, head);
      const double update = beta * errors_[token];
      const double incoming = scale * read_gradient_(token, own);
      add_multiple(key_head(qkv_gradient_, token, queries), incoming, decayed);
      add_multiple(key_head(qkv_gradient_, token, queries), incoming * update, key);
      add_multiple(gradient, incoming, key_head(qkv_, token, queries));
      const double value_gradient = qkv_gradient_(token, value) = beta * dot_of(gradient, key);
      add_multiple(key_head(qkv_gradient_, token, keys), update, gradient);
      add_multiple(key_head(qkv_gradient_, token, keys), -value_gradient, decayed);
      add_multiple(gradient, -value_gradient, key);
      solution_.gate_gradient(token, head) += value_gradient * errors_[token] * (1 - beta);
      solution_.gate_gradient(token, shape_.value_heads + head) +=
          dot_of(gradient, decayed) * decay_slopes_(token, head);
      const double decay = decays_(token, head);
      for (double& entry : gradient) entry *= decay;
    }
  }

  double rate(int64_t head) const { return std::exp(given_.decay_log(0, head)); }
  double decay_input(int64_t token, int64_t head) const {
    return given_.gates(token, shape_.value_heads + head) + given_.decay_bias(0, head);
  }

  const DeltaRuleProblem& given_;
  DeltaRuleShape shape_;
  int64_t tokens_ = given_.qkvz.rows;
  LengthNorm l2_norm_{1, l2_norm_epsilon};
  Matrix betas_{tokens_, shape_.value_heads,
                [&](int64_t token, int64_t head) { return sigmoid_of(given_.gates(token, head)); }};
  Matrix decays_{tokens_, shape_.value_heads, [&](int64_t token, int64_t head) {
                   return given_.positions[token] == 0
                              ? 0
                              : std::exp(-rate(head) * std::log1p(std::exp(decay_input(token, head))));
                 }};
  Matrix decay_slopes_{tokens_, shape_.value_heads,
                       [&](int64_t token, int64_t head) { return -rate(head) * sigmoid_of(decay_input(token, head)); }};
  Matrix convolved_{tokens_, shape_.qkv_width()};
  Matrix activated_ = convolved_;
  Matrix qkv_ = convolved_;
  Matrix qkv_gradient_ = convolved_;
  Matrix read_{tokens_, shape_.value_width()};
  Matrix read_gradient_ = read_;
  Matrix decayed_{tokens_, shape_.key_size};
  std::vector<double> errors_ = std::vector<double>(tokens_);
  DeltaRuleSolution solution_{read_, {tokens_, shape_.qkvz_width()}, {tokens_, given_.gates.columns}};
};

}  // namespace

DeltaRuleSolution solve_delta_rule(const DeltaRuleProblem& problem) { return DeltaRuleSolver(problem).solve(); }

}  // namespace pptrain
