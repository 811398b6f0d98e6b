// The recurrence runs token by token: it has a few percent of a layer's FLOPs, so chunks would gain little here.
// The backward pass needs no saved states. It walks back for all that follows from the state's gradient, and then
// forward again for all that needs the state.

#include "decoding.hpp"
#include "delta_rule_rows.hpp"
#include "rows.hpp"
#include "scratch_matrix.hpp"
#include "sequences.hpp"

namespace pptrain::cpu {
namespace {

using Column = Eigen::Map<Eigen::VectorXf>;
/// A column for each of the key's dimensions.
using HeadState = Eigen::Map<Eigen::MatrixXf>;

float logistic(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

/// One value head's part of the rule's tensors.
class ValueHead {
 public:
  ValueHead(const DeltaRule& rule, int64_t head)
      : rule_(rule),
        shape_(rule.shape),
        head_(head),
        rate_(std::exp(rule.weights.decay_log.row<float>()[head])),
        scale_(1 / std::sqrt(static_cast<float>(shape_.key_size))) {}

  /// `errors` gets what the state did not know of each value. It may be the rule's `read`, which then overwrites it.
  void forward(Sequence sequence, HeadState state, const Tensor& errors) const {
    if (rule_.positions.row<int32_t>()[sequence.first] == 0) state.setZero();
    for (int64_t token = sequence.first; token < sequence.first + sequence.length; ++token) {
      Column error = own(errors, token);
      error = value(rule_.qkv, token);
      error.noalias() -= decay(token) * (state * key(rule_.qkv, token));
      update(state, token, error);
      own(rule_.read, token).noalias() = scale_ * (state * query(rule_.qkv, token));
    }
  }

  /// Adds to the gradients of the head's queries and keys, and replaces its others.
  void backward(Sequence sequence, HeadState state, const Tensor& errors, const DeltaRuleGradients& gradients) const {
    thread_local AlignedBuffer buffer;
    const Tensor anchors = matrix_in(buffer, divide_up(sequence.length, anchor_tokens), state.size());
    state.setZero();
    for (int64_t step = sequence.length - 1; step >= 0; --step) {
      step_back(state, sequence.first + step, errors, gradients);
      if (step % anchor_tokens == 0) row_of(anchors, step / anchor_tokens) = Row(state.data(), state.size());
    }
    state.setZero();
    float of_log_decay = 0;
    for (int64_t step = 0; step < sequence.length; ++step) {
      const int64_t token = sequence.first + step;
      if (step % anchor_tokens == 0)
        of_log_decay = (row_of(anchors, step / anchor_tokens) * Row(state.data(), state.size())).sum();
      gradients.gates.row<float>(token)[shape_.value_heads + head_] =
          of_log_decay * -rate_ * logistic(decay_input(token));
      const Column incoming = own(gradients.output, token);
      const Column value_gradient = value(gradients.qkv, token);
      of_log_decay += value_gradient.dot(value(rule_.qkv, token)) - incoming.dot(own(rule_.read, token));
      key(gradients.qkv, token).noalias() -= decay(token) * (state.transpose() * value_gradient);
      update(state, token, own(errors, token));
      query(gradients.qkv, token).noalias() += scale_ * (state.transpose() * incoming);
    }
  }

 private:
  /// The gradient of a token's log decay is the state before it times that state's gradient. This sum changes only by
  /// what a token reads and writes. It is taken anew after so many tokens, so that roundings do not pile up.
  static constexpr int64_t anchor_tokens = 64;

  void step_back(HeadState& state_gradient, int64_t token, const Tensor& errors,
                 const DeltaRuleGradients& gradients) const {
    const Column error = own(errors, token);
    add_outer(state_gradient, 1, own(gradients.output, token), scale_, query(rule_.qkv, token));
    key(gradients.qkv, token).noalias() += beta(token) * (state_gradient.transpose() * error);
    Column value_gradient = value(gradients.qkv, token);
    value_gradient.noalias() = beta(token) * (state_gradient * key(rule_.qkv, token));
    add_outer(state_gradient, decay(token), value_gradient, -decay(token), key(rule_.qkv, token));
    gradients.gates.row<float>(token)[head_] = value_gradient.dot(error) * (1 - beta(token));
  }

  /// state = state * kept + factor * values * keys^T
  static void add_outer(HeadState& state, float kept, const Column& values, float factor, const Column& keys) {
    for (int64_t i = 0; i < keys.size(); ++i) state.col(i) = state.col(i) * kept + values * (factor * keys[i]);
  }
  void update(HeadState& state, int64_t token, const Column& error) const {
    add_outer(state, decay(token), error, beta(token), key(rule_.qkv, token));
  }

  float beta(int64_t token) const { return logistic(rule_.gates.row<float>(token)[head_]); }
  float decay_input(int64_t token) const {
    return rule_.gates.row<float>(token)[shape_.value_heads + head_] + rule_.weights.decay_bias.row<float>()[head_];
  }
  float decay(int64_t token) const { return std::exp(-rate_ * softplus(decay_input(token))); }

  Column query(const Tensor& qkv, int64_t token, int64_t first = 0) const {
    return {qkv.row<float>(token) + first + head_ / shape_.group() * shape_.key_size, shape_.key_size};
  }
  Column key(const Tensor& qkv, int64_t token) const { return query(qkv, token, shape_.key_width()); }
  Column own(const Tensor& values, int64_t token, int64_t first = 0) const {
    return {values.row<float>(token) + first + head_ * shape_.value_size, shape_.value_size};
  }
  Column value(const Tensor& qkv, int64_t token) const { return own(qkv, token, 2 * shape_.key_width()); }

  const DeltaRule& rule_;
  const DeltaRuleShape& shape_;
  int64_t head_;
  float rate_;
  float scale_;
};

HeadState own_state(const DeltaRuleShape& shape) {
  thread_local AlignedBuffer buffer;
  return {matrix_in(buffer, shape.key_size, shape.value_size).row<float>(), shape.value_size, shape.key_size};
}

Tensor errors_of(const DeltaRule& rule) { return rule.records.reshaped(rule.read.rows, rule.read.columns, DType::f32); }

class CpuDeltaRule final : public DeltaRuleOperations {
 public:
  void forward(const DeltaRule& rule, bool has_backward) override {
    convolve(rule);
    for_each_head(rule.positions, rule.shape.value_heads, [&](Sequence sequence, int64_t head) {
      ValueHead(rule, head).forward(sequence, own_state(rule.shape), has_backward ? errors_of(rule) : rule.read);
    });
    gate_heads(rule);
  }

  void backward(const DeltaRule& rule, const DeltaRuleGradients& gradients) override {
    const DeltaRuleShape& shape = rule.shape;
    gate_heads_backward(rule, gradients);
    for_each_row(rule.qkv.rows,
                 [&](int64_t token) { row_of(gradients.qkv, token).head(2 * shape.key_width()).setZero(); });
    // A task takes all value heads of a key head, so that no two add to one gradient.
    for_each_head(rule.positions, shape.key_heads, [&](Sequence sequence, int64_t key_head) {
      for (int member = 0; member < shape.group(); ++member) {
        ValueHead(rule, key_head * shape.group() + member)
            .backward(sequence, own_state(shape), errors_of(rule), gradients);
      }
    });
    convolve_backward(rule, gradients);
  }

  void decode(const DeltaRule& rule, const DecodedRows& rows, const DeltaRuleCache& cache) override {
    const DeltaRuleShape& shape = rule.shape;
    convolve(rule, rows, cache.inputs);
    CpuDecoding().store(rule.qkvz.column_range(0, shape.qkv_width()), rows, cache.inputs);
    for_each_head(rows.packed_positions.column_range(0, rows.count()), shape.value_heads,
                  [&](Sequence sequence, int64_t head) {
                    const int64_t place = rows.sequences.row<int32_t>()[sequence.first];
                    float* state = cache.states.row<float>(place * shape.value_heads + head);
                    ValueHead(rule, head).forward(sequence, {state, shape.value_size, shape.key_size}, rule.read);
                  });
    gate_heads(rule);
  }
};

}  // namespace

std::unique_ptr<DeltaRuleOperations> CpuBackend::delta_rule() { return std::make_unique<CpuDeltaRule>(); }

}  // namespace pptrain::cpu
