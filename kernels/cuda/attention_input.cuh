#pragma once

#include "attention.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

/// Where a running softmax starts. It is finite, so that a query that has seen no key yet makes no NaN.
constexpr float least_exponent = -1e30F;

/// Which keys each query sees.
struct Visibility {
  explicit Visibility(const Attention& attention)
      : positions(attention.positions), tokens(static_cast<int>(attention.qkv.rows)), most(attention.window - 1) {}

  /// How many earlier keys a query sees.
  PPTRAIN_DEVICE int reach(int query) const {
    const int position = positions.data[query];
    return position < most ? position : most;
  }
  /// It never falls from one query to the next.
  PPTRAIN_DEVICE int first_key(int query) const { return query - reach(query); }

  Rows<const int32_t> positions;
  int tokens;
  int most;
};

/// What every attention kernel reads. A kernel's scores are the products of queries and keys, or their `squashed`
/// values under a cap.
struct AttentionInput : Visibility {
  explicit AttentionInput(const Attention& attention)
      : Visibility(attention),
        qkv(attention.qkv),
        sinks(attention.sinks),
        query_heads(attention.heads.query_heads),
        key_heads(attention.heads.key_heads),
        group(attention.heads.group()),
        head_size(attention.heads.size),
        scale(attention.scale),
        score_to_exponent((attention.cap == 0 ? scale : attention.cap) * log2_e),
        squash_factor(attention.cap == 0 ? 0 : 2 * log2_e * scale / attention.cap) {}

  /// tanh(product x scale / cap). tanh.approx is too coarse, since the cap multiplies its error.
  PPTRAIN_DEVICE float squashed(float product) const {
    return 1 - 2 * ptx::reciprocal(1 + ptx::exp2(product * squash_factor));
  }

  /// The exponent of a head's sink. Without one, its weight is 0.
  PPTRAIN_DEVICE float sink(int head) const { return sinks.data == nullptr ? -INFINITY : sinks.data[head] * log2_e; }

  Rows<const Half> qkv;
  Rows<const float> sinks;
  int query_heads;
  int key_heads;
  int group;
  int head_size;
  float scale;
  float score_to_exponent;  ///< weights are taken as powers of 2
  float squash_factor;      ///< 0 without a cap
};

}  // namespace pptrain::cuda
