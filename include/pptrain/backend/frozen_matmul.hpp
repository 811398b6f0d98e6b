#pragma once

// Matmuls with frozen weights. The operation before one writes its input, and measures each row on its way. One pass
// over that input then quantizes it and runs LoRA's thin matmuls. The matmul leaves an epilogue, which the operation
// after it applies as it reads the result.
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

/// RMSNorm, or with `centered` a LayerNorm without bias.
struct Norm {
  Tensor weight;  ///< [1, columns] f32
  float epsilon = 0;
  bool centered = false;
};

/// A GPU's kernels between the GEMMs work on strips of this many columns.
inline constexpr int strip_width = largest_hadamard;
/// They take LoRA's ranks in groups, of which they hold `most_deltas` in registers.
inline constexpr int group_ranks = 16;
inline constexpr size_t most_deltas = 3;

/// Whether an int8 matmul can read a norm's input directly, so that the normalized values never exist. The norm's
/// weight then joins the Hadamard transform, and 1 / rms the row's scale. That needs the range of bf16.
inline bool can_fold(const Norm& norm, DType precision, int64_t rank_groups) {
  return precision == DType::bf16 && !norm.centered && norm.weight.columns % strip_width == 0 &&
         rank_groups <= static_cast<int64_t>(most_deltas);
}

/// What the operation before a matmul must write: the values, and each [1, tokens] f32 list that is not empty. Only
/// the backend reads `absmax` before `prepare_input`, so it may leave that list until then.
struct MatmulInput {
  Tensor values;
  Tensor absmax{};  ///< for int8, of each row after the Hadamard transform

  Norm folded_norm{};  ///< forward, if the matmul's input is this norm of the values
  Tensor inverse_rms{};

  /// Backward through a folded norm: the dot of each row of the values, which are a gradient, with the matmul's forward
  /// result. The matmul is linear, so that is the dot that the norm needs from its other side.
  Tensor dots{};
  Tensor forward_result{};

  MatmulInput row_range(int64_t first, int64_t count) const;
};

/// The input of a frozen matmul, once it is prepared.
struct QuantizedInput {
  Tensor values;
  Tensor codes{};   ///< i8, shaped like the values. Empty unless the matmul runs in int8.
  Tensor absmax{};  ///< [1, tokens] f32, of each row after the Hadamard transform
};

/// What dropout's masks need.
struct DropoutContext {
  Tensor token_keys{};  ///< [1, tokens] i32
  Tensor scratch{};     ///< shaped like the input that is masked
};

/// result = scale * the input's columns from `first_column` on x factor. Forward, the factor is LoRA's A; backward, B.
struct ThinMatmul {
  Tensor factor;  ///< [columns, rank]
  Tensor result;  ///< [tokens, rank]
  int64_t first_column = 0;
  DropoutMask mask{};        ///< forward; it applies to the input
  Tensor factor_gradient{};  ///< backward: f32, and gains those columns^T x `forward_low`
  Tensor forward_low{};
};

/// What one pass over a matmul's input yields.
struct InputPreparation {
  Tensor codes{};
  std::vector<ThinMatmul> thin_matmuls{};  ///< in the order of their columns
  float scale = 1;
  DropoutContext dropout{};
  Tensor saved_inverse_rms{};  ///< under a folded norm, a copy for the backward pass
};

/// low x factor^T, which is added to the result's columns from `first_column` on. Forward, these are LoRA's scaled xA
/// and B; backward, the gradient of xA, and A.
struct LoraDelta {
  Tensor low;     ///< [tokens, rank]
  Tensor factor;  ///< [columns, rank]
  int64_t first_column = 0;
  DropoutMask mask{};        ///< backward; it applies to the delta, and to the forward input
  Tensor factor_gradient{};  ///< backward: f32, and gains the forward input^T x low
};

/// A matmul's raw result, and what remains to be applied to it: int8's scales, the bias and the LoRA deltas.
struct Epilogue {
  Tensor values;          ///< the result, unless that lies in `accumulators`
  Tensor accumulators{};  ///< i32; each is multiplied by `unit`, its row's absmax and its column's absmax
  Tensor row_absmax{};
  Tensor column_absmax{};
  float unit = 0;
  Tensor bias{};  ///< [1, columns] f32
  std::vector<LoraDelta> deltas{};
  DropoutContext dropout{};
  /// Backward, for the factors' gradients. It may be the memory of `values`, and is empty if the operation that applies
  /// the epilogue computes it anyway.
  Tensor forward_input{};

  bool is_final() const { return accumulators.empty() && bias.empty() && deltas.empty(); }
  bool has_factor_gradients() const { return !deltas.empty() && !deltas[0].factor_gradient.empty(); }
};

/// Buffers that all frozen matmuls of a stage use in turn.
struct MatmulScratch {
  Tensor dequantized;  ///< a slice of weights; while loading, a slice of the checkpoint
  Tensor accumulators;
};

}  // namespace pptrain
