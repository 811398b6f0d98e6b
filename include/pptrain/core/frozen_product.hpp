#pragma once

// Products with frozen weights. The operation that makes the input leaves an Operand, the product returns a Pending,
// and the next operation finishes that as it reads. So the model does not depend on which arithmetic runs.
//
// In 8 bits, both sides are rotated along the sum by a block Hadamard transform, which spreads outliers and leaves the
// product as it is. Each of their rows is then scaled to its largest magnitude and rounded.

#include <algorithm>
#include <array>
#include <vector>

#include "pptrain/core/random.hpp"
#include "pptrain/core/tensor.hpp"

namespace pptrain {

enum class Direction : uint8_t { forward, backward };
enum class Quantization : uint8_t { nf4, int8, none };
/// As model.quantization spells it.
std::string_view name_of(Quantization format);
/// Refuses an unknown name.
Quantization quantization_named(std::string_view name);

/// Quantized weights have a scale for each block of this many, which is its largest magnitude.
inline constexpr int block_size = 64;
constexpr int weights_per_byte(Quantization format) { return format == Quantization::nf4 ? 2 : 1; }

inline constexpr int largest_rotation = 256;
/// The block of the Hadamard transform, for a sum of `depth` terms. That is a multiple of the block size.
inline int rotation_size(int64_t depth) {
  return static_cast<int>(std::min<int64_t>(depth & -depth, largest_rotation));
}
inline constexpr float operand_levels = 127;

/// A matrix of [outputs, inputs] that is not trained.
struct FrozenMatrix {
  Quantization quantization = Quantization::none;
  Tensor values;  ///< the weights, or their codes as bytes
  Tensor scales;  ///< if quantized, [outputs, inputs / 64] in the checkpoint's type
  /// For 8-bit products, by direction: [1, the result's columns] f32, the largest rotated weight of each.
  std::array<Tensor, 2> largest{};

  int64_t outputs() const { return values.rows; }
  int64_t inputs() const { return values.columns * weights_per_byte(quantization); }
  const Tensor& largest_for(Direction direction) const { return largest[static_cast<size_t>(direction)]; }
  FrozenMatrix output_range(int64_t first, int64_t count) const;
  /// Both numbers are multiples of the block size.
  FrozenMatrix input_range(int64_t first, int64_t count) const;
};

struct Operand {
  Tensor values;
  Tensor codes{};    ///< i8, shaped like the values. Empty unless the product runs in 8 bits.
  Tensor largest{};  ///< [1, tokens] f32, of each rotated row
};

/// low x factor^T, which is added to the result's columns from `first_column` on.
struct LowRankTerm {
  Tensor low;     ///< [tokens, rank]
  Tensor factor;  ///< [columns, rank]
  int64_t first_column = 0;
  DropoutMask mask{};  ///< applies to the term
};
inline constexpr size_t most_terms = 3;

/// A product's result, before its scales, its bias and its adapters are applied.
struct Pending {
  Tensor values;  ///< the product, unless that lies in `sums`
  Tensor sums{};  ///< i32; each stands for sum x unit x its row's largest x its column's largest
  Tensor row_largest{};
  Tensor column_largest{};
  float unit = 0;
  Tensor bias{};  ///< [1, columns] f32
  std::vector<LowRankTerm> terms{};
  float term_scale = 0;
  Tensor token_keys{};  ///< for the terms' masks

  bool is_final() const { return sums.empty() && bias.empty() && terms.empty(); }
};

/// Buffers that all frozen products of a stage use in turn.
struct ProductScratch {
  Tensor expansion;  ///< a slice of weights; while loading, a slice of the checkpoint
  Tensor sums;
};

}  // namespace pptrain
