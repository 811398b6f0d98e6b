#pragma once

// What all kernels of the delta rule share. They exist in bf16 only, and so are empty on sm_75.

#include "delta_rule.hpp"
#include "reductions.cuh"

namespace pptrain::cuda::delta {

constexpr int head_size = DeltaRuleShape::gpu_head_size;
constexpr int taps = DeltaRuleShape::gpu_taps;
constexpr int head_lanes = head_size / vector_size;
constexpr float query_scale = 0.08838834764831845F;  // 1 / sqrt(head_size)

PPTRAIN_DEVICE Vector load_bf16(const Half* address) { return load(Place<const Half>{address, false}); }
PPTRAIN_DEVICE void store_bf16(Half* address, const Vector& vector) { store(Place<Half>{address, false}, vector); }

/// Of two heads, each of which is spread over half a warp.
PPTRAIN_DEVICE float dot_head(const Vector& a, const Vector& b) {
  return reduce_lanes<head_lanes>(sum_of(a * b), Sum());
}
PPTRAIN_DEVICE float inverse_length(const Vector& head) { return rsqrtf(dot_head(head, head) + l2_norm_epsilon); }

PPTRAIN_DEVICE float logistic(float x) { return ptx::reciprocal(1 + exponential(-x)); }
PPTRAIN_DEVICE Vector silu_of(const Vector& x) {
  return make_vector([&](int i) { return x[i] * logistic(x[i]); });
}
PPTRAIN_DEVICE Vector silu_slope(const Vector& x) {
  return make_vector([&](int i) {
    const float share = logistic(x[i]);
    return share * (1 + x[i] * (1 - share));
  });
}

struct TokenGates {
  float beta;
  float log_decay;
  float decay_slope;  ///< of `log_decay`, by its input
};

struct GateInput {
  explicit GateInput(const DeltaRule& rule)
      : logits(rule.gates),
        decay_log(rule.weights.decay_log),
        decay_bias(rule.weights.decay_bias),
        heads(rule.shape.value_heads) {}

  PPTRAIN_DEVICE TokenGates at(int token, int head) const {
    const float input = logits[token][heads + head] + decay_bias.data[head];
    const float rate = exponential(decay_log.data[head]);
    return {logistic(logits[token][head]), -rate * (input > 20 ? input : log1pf(exponential(input))),
            -rate * logistic(input)};
  }

  Rows<const float> logits;
  Rows<const float> decay_log;
  Rows<const float> decay_bias;
  int heads;
};

}  // namespace pptrain::cuda::delta
