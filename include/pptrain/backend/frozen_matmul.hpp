#pragma once

// Products with frozen weights. The operation that makes the input leaves an QuantizedInput, the product returns a
// Epilogue, and the next operation finishes that as it reads. So the model does not depend on which arithmetic runs.
//
// In 8 bits, both sides are rotated along the sum by a block Hadamard transform, which spreads outliers and leaves the
// product as it is. Each of their rows is then scaled to its largest magnitude and rounded.

#include <algorithm>
#include <array>
#include <vector>

#include "pptrain/backend/tensor.hpp"
#include "pptrain/base/random.hpp"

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

inline constexpr int largest_hadamard = 256;
/// The block of the Hadamard transform, for a sum of `depth` terms. That is a multiple of the block size.
inline int hadamard_size(int64_t depth) {
  return static_cast<int>(std::min<int64_t>(depth & -depth, largest_hadamard));
}
inline constexpr float input_levels = 127;

/// A matrix of [outputs, inputs] that is not trained.
struct FrozenMatrix {
  Quantization quantization = Quantization::none;
  Tensor values;  ///< the weights, or their codes as bytes
  Tensor scales;  ///< if quantized, [outputs, inputs / 64] in the checkpoint's type
  /// For 8-bit products, by direction: [1, the result's columns] f32, the largest rotated weight of each.
  std::array<Tensor, 2> absmax{};

  int64_t outputs() const { return values.rows; }
  int64_t inputs() const { return values.columns * weights_per_byte(quantization); }
  const Tensor& absmax_for(Direction direction) const { return absmax[static_cast<size_t>(direction)]; }
  FrozenMatrix output_range(int64_t first, int64_t count) const;
  /// Both numbers are multiples of the block size.
  FrozenMatrix input_range(int64_t first, int64_t count) const;
};

struct QuantizedInput {
  Tensor values;
  Tensor codes{};   ///< i8, shaped like the values. Empty unless the product runs in 8 bits.
  Tensor absmax{};  ///< [1, tokens] f32, of each rotated row
};

/// low x factor^T, which is added to the result's columns from `first_column` on.
struct LoraDelta {
  Tensor low;     ///< [tokens, rank]
  Tensor factor;  ///< [columns, rank]
  int64_t first_column = 0;
  DropoutMask mask{};  ///< applies to the term
};
inline constexpr size_t most_deltas = 3;

/// A product's result, before its scales, its bias and its adapters are applied.
struct Epilogue {
  Tensor values;          ///< the product, unless that lies in `accumulators`
  Tensor accumulators{};  ///< i32; each stands for sum x unit x its row's largest x its column's largest
  Tensor row_absmax{};
  Tensor column_absmax{};
  float unit = 0;
  Tensor bias{};  ///< [1, columns] f32
  std::vector<LoraDelta> deltas{};
  float delta_scale = 0;
  Tensor token_keys{};  ///< for the terms' masks

  bool is_final() const { return accumulators.empty() && bias.empty() && deltas.empty(); }
};

/// Buffers that all frozen products of a stage use in turn.
struct MatmulScratch {
  Tensor dequantized;  ///< a slice of weights; while loading, a slice of the checkpoint
  Tensor accumulators;
};

}  // namespace pptrain
