#pragma once

// The steps of attention, each of which launches its kernels. docs/kernels.md has the design.

#include <cuda_runtime_api.h>

#include "pptrain/backend/operations.hpp"

namespace pptrain::cuda {

/// Tiles lie on the micro-batch's own grid, across the borders of sequences, and a mask keeps the sequences apart.
/// So short sequences fill tiles as well as long ones, and no row needs a bounds check.
constexpr int tile_tokens = 128;

/// The one head size above 256. It has kernels for bf16 without a cap.
constexpr int wide_head_size = 512;

/// What follows from the packing of sequences. All are rows of i32, and the forward pass leaves the last two empty.
struct TileOrder {
  Tensor query_tiles;   ///< [tiles] those whose queries see the most keys first
  Tensor key_tiles;     ///< [tiles] those whose keys are seen by the most queries first
  Tensor last_queries;  ///< [tokens] the last query that sees each key
};

struct AttentionCard {
  cudaStream_t stream;
  int multiprocessors;
  bool is_roomy;  ///< an SM holds two blocks of 96 KiB, as on an H100
};

void order_tiles(const AttentionCard& card, const Attention& attention, const TileOrder& order);
void find_output(const AttentionCard& card, const Attention& attention, const TileOrder& order);
/// Leaves delta in the gradients' scratch: each query's output times its gradient, which softmax's gradient subtracts.
void find_query_gradient(const AttentionCard& card, const Attention& attention, const TileOrder& order,
                         const AttentionGradients& gradients);
/// Reads delta. `workspace` is a row of f32.
void find_key_value_gradient(const AttentionCard& card, const Attention& attention, const TileOrder& order,
                             const AttentionGradients& gradients, const Tensor& workspace);
void find_wide_key_value_gradient(const AttentionCard& card, const Attention& attention, const TileOrder& order,
                                  const AttentionGradients& gradients);

}  // namespace pptrain::cuda
