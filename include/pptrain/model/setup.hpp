#pragma once

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/backend/arena.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The model as it is trained.
struct ModelSetup {
  ModelSpec spec;
  AdapterSpec adapter;
  Quantization quantization = Quantization::nf4;

  /// Ranks are stored rounded up, for aligned products. The extra weights are zero, and so are their gradients.
  int64_t stored_rank() const { return round_up(adapter.rank, 8); }
  /// The adapted projections of one product.
  std::vector<Projection> adapted(Product product) const;
  int64_t inputs(Product product) const;
  int64_t outputs(Product product) const;
  int64_t frozen_per_layer() const;
  /// Those of the A matrices, and those that LoRA+ trains faster.
  std::pair<int64_t, int64_t> trained_by_rate() const;
  int64_t trained_per_layer() const { return trained_by_rate().first + trained_by_rate().second; }
};

/// Where, and at which size, the model's tensors are laid out.
struct Placement {
  const ModelSetup& model;
  Arena& arena;
  Arena& host_arena;
  DType precision;
  bool int8_matmul;
  int64_t tokens;  ///< a micro-batch's capacity
  int64_t mlp_tokens;
  int64_t cache_tokens;

  int64_t positions() const { return std::max(tokens, cache_tokens); }
  Placement on_host() const {
    return {model, host_arena, host_arena, precision, int8_matmul, tokens, mlp_tokens, cache_tokens};
  }
  int64_t tokens_in(Product product) const {
    return product == Product::gate_up || product == Product::down ? mlp_tokens : tokens;
  }

  Tensor per_token(Purpose purpose, int64_t width) const { return arena.take(purpose, precision, tokens, width); }
};

/// Buffers that every layer of a stage uses in turn.
struct Scratch {
  Scratch(const Placement& place, int64_t dequantized_bytes);

  MatmulScratch product;
  QuantizedInput quantized;  ///< room for codes, as is the next
  QuantizedInput residual_gradient;
  Tensor branch;  ///< forward, what is added to the residual; backward, the attention output's gradient
  Tensor qkv_gradient;
  Tensor attention;
  Tensor low_rank_gradient;
  Tensor dropped;
  Tensor rope_table;  ///< constant, as is the next
  Tensor window_rope_table;
};

struct PassKind {
  bool training = false;  ///< with dropout, and with 8-bit products where they were chosen
  bool adapted = true;
  bool spared_dropout = false;
};

/// One micro-batch on its way through a stage.
struct Pass {
  Backend& backend;
  const Scratch& scratch;
  Tensor positions;
  Tensor rope_rows;
  Tensor token_keys;
  PassKind kind;
  int64_t cached_rows = 0;                 ///< when sampling: so many rows continue the sequence in the layers' caches
  std::span<const uint8_t> int8_choice{};  ///< by product, as in int8_matmul.hpp; empty if none runs so
  /// By product. If set, each runs both ways, its error in the first `measured_rows` is noted, and the exact one
  /// counts.
  std::span<double> errors{};
  int64_t measured_rows = 0;
  int64_t first_row = 0;  ///< of a part of the micro-batch

  int64_t rows() const { return positions.columns; }
  Pass part(int64_t first, int64_t count) const;
  /// The start of a buffer, as one row of `width` for each token.
  Tensor view(const Tensor& buffer, int64_t width) const { return buffer.reshaped(rows(), width); }
};

}  // namespace pptrain
