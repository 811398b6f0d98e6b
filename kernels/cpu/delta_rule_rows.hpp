#pragma once

// The steps before and after the delta rule's recurrence, which need no state.

#include "pptrain/backend/delta_rule.hpp"

namespace pptrain::cpu {

/// From `qkvz` to `qkv`. When decoding, the cache has the inputs from before the pass.
void convolve(const DeltaRule& rule, const DecodedRows& rows = {}, const SequenceCache& cache = {});
void convolve_backward(const DeltaRule& rule, const DeltaRuleGradients& gradients);
/// From `read` to `output`.
void gate_heads(const DeltaRule& rule);
/// Replaces the gradient of `output` by that of `read`.
void gate_heads_backward(const DeltaRule& rule, const DeltaRuleGradients& gradients);

}  // namespace pptrain::cpu
