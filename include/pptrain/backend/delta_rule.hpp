#pragma once

// Everything of a gated delta rule between its input projections and its output projection. docs/delta-rule.md has
// the formulas. A row is a token unless a comment says otherwise.

#include "pptrain/backend/decoding.hpp"

namespace pptrain {

struct DeltaRuleShape {
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int taps = 0;  ///< of the convolution

  int group() const { return value_heads / key_heads; }
  int64_t key_width() const { return int64_t{key_heads} * key_size; }
  int64_t value_width() const { return int64_t{value_heads} * value_size; }
  int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  int64_t qkvz_width() const { return qkv_width() + value_width(); }

  /// For each token. In fp32, which only the CPU has, that is the token's error. The GPU has a chunk's factors,
  /// state and updates, and in the backward pass the state's gradient.
  int64_t record_bytes(DType precision) const {
    return precision == DType::f32 ? 4 * value_width() : value_heads * gpu_record_bytes;
  }
  int64_t scratch_bytes(DType precision) const { return precision == DType::f32 ? 0 : value_heads * gpu_scratch_bytes; }
  bool has_gpu_kernels() const { return key_size == gpu_head_size && value_size == gpu_head_size && taps == gpu_taps; }

  static constexpr int gpu_head_size = 128;
  static constexpr int gpu_taps = 4;
  static constexpr int gpu_chunk_tokens = 64;
  static constexpr int64_t gpu_record_bytes = 948;
  static constexpr int64_t gpu_scratch_bytes = 512;
};

/// Under the root of the L2 norm of a query or a key.
inline constexpr float l2_norm_epsilon = 1e-6F;

/// All are f32.
struct DeltaRuleWeights {
  Tensor convolution;  ///< [qkv width, taps]; the last tap is the token's own
  Tensor decay_log;    ///< [1, value heads]
  Tensor decay_bias;   ///< the same
  Tensor head_norm;    ///< [1, value size]
  float epsilon = 0;   ///< of that norm
};

struct DeltaRule {
  DeltaRuleShape shape;
  DeltaRuleWeights weights;
  Tensor positions;  ///< [1, tokens] i32; the state and the convolution restart at each 0
  Tensor qkvz;       ///< all Q, all K, all V and the gate Z, as they were projected
  Tensor gates;      ///< f32: each value head's logit of beta, and then its input of the decay

  // The forward pass writes these.
  Tensor qkv;      ///< after the convolution, SiLU and the L2 norms
  Tensor records;  ///< one row of u8, with the shape's record_bytes for each token
  Tensor read;     ///< [tokens, value width]: what the queries read from the states
  Tensor output;   ///< the same, normalized and gated
};

/// All have the activations' precision.
struct DeltaRuleGradients {
  Tensor output;  ///< the backward pass overwrites it
  Tensor qkvz;
  Tensor gates;
  Tensor qkv;      ///< scratch
  Tensor scratch;  ///< one row of u8, with the shape's scratch_bytes for each token
};

/// Where each sequence stands. It may hold anything before position 0.
struct DeltaRuleCache {
  SequenceCache inputs;  ///< of the convolution, with a capacity of taps - 1
  Tensor states;         ///< [sequences * value heads, key size * value size] f32
};

/// A GPU takes only bf16, and shapes that have kernels.
class DeltaRuleOperations {
 public:
  virtual ~DeltaRuleOperations() = default;

  /// Without `has_backward`, the records are only scratch.
  virtual void forward(const DeltaRule& rule, bool has_backward) = 0;
  virtual void backward(const DeltaRule& rule, const DeltaRuleGradients& gradients) = 0;
  /// The forward pass over any number of tokens, which start or continue the cache's sequences. It needs no records.
  virtual void decode(const DeltaRule& rule, const DecodedRows& rows, const DeltaRuleCache& cache) = 0;
};

}  // namespace pptrain
