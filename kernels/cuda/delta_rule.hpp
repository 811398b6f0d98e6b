#pragma once

// The steps of the gated delta rule, each of which launches its kernels. docs/delta-rule.md has the design.

#include <cuda_runtime_api.h>

#include "pptrain/backend/delta_rule.hpp"

namespace pptrain::cuda::delta {

/// From `qkvz` to `qkv`.
void convolve(cudaStream_t stream, const DeltaRule& rule);
void find_factors(cudaStream_t stream, const DeltaRule& rule);
void scan_forward(cudaStream_t stream, const DeltaRule& rule, bool has_backward);
/// Takes the place of the last three when decoding, and brings the cached states up to date.
void continue_sequences(cudaStream_t stream, const DeltaRule& rule, const DecodedRows& rows,
                        const DeltaRuleCache& cache);
void gate_heads(cudaStream_t stream, const DeltaRule& rule);

/// Replaces the gradient of `output` by that of `read`.
void gate_heads_backward(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients);
/// Finds the gradients of the values and the states.
void scan_backward(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients);
/// Those of the queries, the keys and the gates.
void find_chunk_gradients(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients);
void convolve_backward(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients);

}  // namespace pptrain::cuda::delta
