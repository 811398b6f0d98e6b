#pragma once

// The arguments of Backend's operations. A row is a token unless a comment says otherwise.

#include "pptrain/backend/frozen_matmul.hpp"

namespace pptrain {

enum class Write : uint8_t { replace, add };

/// One input of a matmul.
struct MatmulOperand {
  MatmulOperand(const Tensor& stored, bool is_transposed = false) : matrix(stored), transposed(is_transposed) {}
  int64_t rows() const { return transposed ? matrix.columns : matrix.rows; }
  int64_t columns() const { return transposed ? matrix.rows : matrix.columns; }

  Tensor matrix;
  bool transposed;
};
inline MatmulOperand transpose(const Tensor& matrix) { return {matrix, true}; }

void check_matmul_shapes(const MatmulOperand& left, const MatmulOperand& right, const Tensor& result);

/// A row of `qkv` holds the query heads, then the key heads, then the value heads.
struct HeadShape {
  int query_heads = 0;
  int key_heads = 0;
  int size = 0;

  int64_t query_width() const { return int64_t{query_heads} * size; }
  int64_t key_width() const { return int64_t{key_heads} * size; }
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
  int group() const { return query_heads / key_heads; }
  bool operator==(const HeadShape&) const = default;
};

struct Rope {
  Tensor table_rows{};       ///< [1, tokens] i32
  Tensor table{};            ///< f32: the cosines, then the sines. Its width is how many of a head's columns rotate.
  bool interleaved = false;  ///< neighbouring columns form the pairs, instead of the two halves
};

/// What lies between the matmul that gives Q, K and V, and attention. Each part may be absent, and they run in this
/// order.
struct HeadTransform {
  HeadShape heads;
  bool values_from_keys = false;  ///< the input has no value heads, and its key heads stand in for them
  Norm norm{};                    ///< with a row of weights for each head. Heads past its last row pass unchanged.
  Rope rope{};                    ///< of queries and keys
  float query_beta = 0;           ///< queries are multiplied by query_factor(query_beta, position / query_period)
  int query_period = 1;
  Tensor positions{};
};

PPTRAIN_SHARED float query_factor(float beta, int periods) { return 1 + beta * logf(static_cast<float>(1 + periods)); }

inline constexpr int no_window = INT32_MAX;

/// Causal attention over packed sequences.
struct Attention {
  HeadShape heads;
  float scale = 0;
  Tensor positions;  ///< [1, tokens] i32; each 0 starts a sequence, and no token sees past it
  Tensor qkv;
  Tensor output;           ///< [tokens, query width]
  Tensor log_sum_exp;      ///< [query heads, tokens] f32, of each query's scores
  int window = no_window;  ///< the most keys that a query sees, its own included
  float cap = 0;           ///< if set, a score becomes cap x tanh(score / cap)
  Tensor sinks{};          ///< [1, query heads] f32, if each head has one more score, without a value
};

struct AttentionGradients {
  Tensor output;
  Tensor qkv;
  Tensor scratch;  ///< shaped like log_sum_exp
};

/// x * sigmoid(linear * x + cubic * x^3)
struct Activation {
  float linear;
  float cubic;

  bool operator==(const Activation&) const = default;
};
inline constexpr Activation silu{1, 0};
inline constexpr Activation gelu_tanh{1.5957691216F, 1.5957691216F * 0.044715F};

struct CrossEntropy {
  Tensor logits;  ///< replaced by their gradient, which is 0 past the vocabulary and in ignored rows
  Tensor labels;  ///< [1, rows] i32
  Tensor losses;  ///< [1, rows] f32
  int vocabulary = 0;
  float gradient_scale = 0;
  float cap = 0;     ///< as in attention
  Tensor weights{};  ///< [1, rows] f32, if each row's gradient has a factor of its own
};

/// DoRA's numbers for some rows of weights, each as [1, rows] f32.
struct Gains {
  Tensor magnitudes;
  Tensor inverse_norms;
  Tensor factors;  ///< magnitudes * inverse_norms
};

enum class Summand : uint8_t { values, squares };

/// Every trained number of a rank, each tensor as [1, count].
struct TrainedState {
  Tensor master;    ///< f32
  Tensor gradient;  ///< f32
  Tensor mean;      ///< f32
  Tensor variance;  ///< f32
  Tensor working;   ///< what the matmuls read; it may be the same memory as `master`

  TrainedState part(int64_t first, int64_t count) const {
    return {master.column_range(first, count), gradient.column_range(first, count), mean.column_range(first, count),
            variance.column_range(first, count), working.column_range(first, count)};
  }
};

}  // namespace pptrain
