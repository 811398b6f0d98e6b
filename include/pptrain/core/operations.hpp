#pragma once

// The arguments of Backend's operations. A row is a token unless a comment says otherwise.

#include "pptrain/core/random.hpp"
#include "pptrain/core/tensor.hpp"

namespace pptrain {

enum class Direction : uint8_t { forward, backward };
enum class Write : uint8_t { replace, add };
enum class Quantization : uint8_t { nf4, int8, none };

/// Quantized weights have a scale for each block of this many, which is its largest magnitude.
inline constexpr int block_size = 64;
constexpr int weights_per_byte(Quantization format) { return format == Quantization::nf4 ? 2 : 1; }

/// The input of a product with frozen weights, in the form in which its producer leaves it for that product.
struct Operand {
  Tensor values;
};

/// The result of a product with frozen weights. Only the operation that consumes it may read it, and after
/// that `sum` holds the values, so that the model does not depend on when the arithmetic finishes them.
struct Pending {
  Tensor sum;
};

/// A matrix of [outputs, inputs] that is not trained.
struct FrozenMatrix {
  Quantization quantization = Quantization::none;
  Tensor values;  ///< the weights, or their codes as bytes
  Tensor scales;  ///< if quantized, [outputs, inputs / 64] in the checkpoint's type

  int64_t outputs() const { return values.rows; }
  int64_t inputs() const { return values.columns * weights_per_byte(quantization); }
  FrozenMatrix output_range(int64_t first, int64_t count) const;
  /// Both numbers are multiples of the block size.
  FrozenMatrix input_range(int64_t first, int64_t count) const;
};

/// One side of a matrix product.
struct Factor {
  Factor(const Tensor& stored, bool is_transposed = false) : matrix(stored), transposed(is_transposed) {}
  int64_t rows() const { return transposed ? matrix.columns : matrix.rows; }
  int64_t columns() const { return transposed ? matrix.rows : matrix.columns; }

  Tensor matrix;
  bool transposed;
};
inline Factor transpose(const Tensor& matrix) { return {matrix, true}; }

void check_product(const Factor& left, const Factor& right, const Tensor& result);

struct RmsNorm {
  Tensor weight;  ///< [1, hidden] f32
  float epsilon = 0;
};

/// A row of `qkv` holds the query heads, then the key heads, then the value heads.
struct HeadShape {
  int query_heads = 0;
  int key_heads = 0;
  int size = 0;

  int64_t query_width() const { return int64_t{query_heads} * size; }
  int64_t key_width() const { return int64_t{key_heads} * size; }
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
  int group() const { return query_heads / key_heads; }
};

struct Rotation {
  HeadShape heads;
  Tensor positions;  ///< [1, tokens] i32
  Tensor table;      ///< [positions, head size] f32: the cosines, then the sines
};

/// Causal attention over packed sequences.
struct Attention {
  HeadShape heads;
  float scale = 0;
  Tensor positions;  ///< [1, tokens] i32; each 0 starts a sequence, and no token sees past it
  Tensor qkv;
  Operand output;   ///< [tokens, query width]
  Tensor log_sums;  ///< [query heads, tokens] f32: each softmax's log of its denominator
};

struct AttentionGradients {
  Pending output;
  Tensor qkv;
  Tensor scratch;  ///< shaped like log_sums
};

struct Dropout {
  DropoutMask mask;
  Tensor token_keys;  ///< [1, tokens] i32
};

struct CrossEntropy {
  Tensor logits;  ///< replaced by their gradient, which is 0 past the vocabulary and in ignored rows
  Tensor labels;  ///< [1, rows] i32
  Tensor losses;  ///< [1, rows] f32
  int vocabulary = 0;
  float gradient_scale = 0;
};

enum class Summand : uint8_t { values, squares };

/// Every trained number of a rank, each tensor as [1, count].
struct TrainedState {
  Tensor master;    ///< f32
  Tensor gradient;  ///< f32
  Tensor mean;      ///< f32
  Tensor variance;  ///< f32
  Tensor working;   ///< what the products read; it may be the same memory as `master`

  TrainedState part(int64_t first, int64_t count) const {
    return {master.column_range(first, count), gradient.column_range(first, count), mean.column_range(first, count),
            variance.column_range(first, count), working.column_range(first, count)};
  }
};

}  // namespace pptrain
