#pragma once

// Matmuls with frozen weights. The operation before one writes its input, quantized if the matmul runs in int8. The
// matmul leaves an epilogue, which the operation after it applies as it reads the result.
//
// In int8, the input and the weights first pass a block Hadamard transform along the summed dimension. That spreads
// outliers, and leaves the result as it is. Each row is then scaled by its absmax and rounded.

#include <algorithm>
#include <array>
#include <vector>

#include "pptrain/backend/tensor.hpp"
#include "pptrain/backend/weight_format.hpp"
#include "pptrain/base/random.hpp"

namespace pptrain {

enum class Direction : uint8_t { forward, backward };

inline constexpr int largest_hadamard = 256;
/// The transform's block for a summed dimension of `depth`, which is a multiple of block_size.
inline int hadamard_size(int64_t depth) {
  return static_cast<int>(std::min<int64_t>(depth & -depth, largest_hadamard));
}
/// The largest int8 code of a matmul's input.
inline constexpr float input_levels = 127;

/// A matrix of [outputs, inputs] that is not trained.
struct FrozenMatrix {
  Quantization quantization = Quantization::none;
  Tensor values;  ///< the weights, or their codes as bytes
  Tensor scales;  ///< if quantized, [outputs, inputs / 64] in the checkpoint's type
  /// For int8 matmuls, by direction: [1, the result's columns] f32, each one's absmax after the Hadamard transform.
  std::array<Tensor, 2> absmax{};
  float output_scale = 1;

  int64_t outputs() const { return values.rows; }
  int64_t inputs() const { return values.columns * weights_per_element(quantization); }
  const Tensor& absmax_for(Direction direction) const { return absmax[static_cast<size_t>(direction)]; }
  FrozenMatrix output_range(int64_t first, int64_t count) const;
  /// Both numbers are multiples of the block size.
  FrozenMatrix input_range(int64_t first, int64_t count) const;
};

/// The input of a frozen matmul.
struct QuantizedInput {
  Tensor values;
  Tensor codes{};   ///< i8, shaped like the values. Empty unless the matmul runs in int8.
  Tensor absmax{};  ///< [1, tokens] f32, of each row after the Hadamard transform

  QuantizedInput row_range(int64_t first, int64_t count) const {
    if (codes.empty()) return {values.row_range(first, count)};
    return {values.row_range(first, count), codes.row_range(first, count), absmax.column_range(first, count)};
  }
};

/// low x factor^T, which is added to the result's columns from `first_column` on. Forward, these are LoRA's xA and B;
/// backward, the gradient of xA, and A.
struct LoraDelta {
  Tensor low;     ///< [tokens, rank]
  Tensor factor;  ///< [columns, rank]
  int64_t first_column = 0;
  DropoutMask mask{};  ///< applies to the delta
};
inline constexpr size_t most_deltas = 3;

/// A matmul's raw result, and what remains to be applied to it: int8's scales, the bias and the LoRA deltas.
struct Epilogue {
  Tensor values;          ///< the result, unless that lies in `accumulators`
  Tensor accumulators{};  ///< i32; each is multiplied by `unit`, its row's absmax and its column's absmax
  Tensor row_absmax{};
  Tensor column_absmax{};
  float unit = 0;
  Tensor bias{};  ///< [1, columns] f32
  std::vector<LoraDelta> deltas{};
  float delta_scale = 0;
  Tensor token_keys{};  ///< for the deltas' masks

  bool is_final() const { return accumulators.empty() && bias.empty() && deltas.empty(); }
};

/// Buffers that all frozen matmuls of a stage use in turn.
struct MatmulScratch {
  Tensor dequantized;  ///< a slice of weights; while loading, a slice of the checkpoint
  Tensor accumulators;
};

}  // namespace pptrain
