// The backward pass has one kernel that keeps queries and one that keeps keys, and both find the scores again. Each
// sum then has one owner, so there are no atomics and the result repeats to the bit, for seven products in place of
// five.

#include "attention.hpp"

#include "cuda_backend.hpp"
#include "pptrain/base/expect.hpp"

namespace pptrain::cuda {
namespace {

AttentionCard describe(const Gpu& gpu, cudaStream_t stream) {
  return {stream, gpu.processors, gpu.shared_bytes_per_processor >= 194 * kibibyte};
}

/// Hands out the workspace, row by row.
class Workspace {
 public:
  Workspace(std::byte* data, int64_t bytes) : rest_{data, DType::f32, 1, bytes / 4, bytes / 4} {}

  Tensor take_integers(int64_t count) {
    const int64_t aligned = round_up(count, 64);
    expect(aligned <= rest_.columns, "a micro-batch whose order of tiles fits the workspace");
    const Tensor taken = rest_.reshaped(1, count, DType::i32);
    rest_ = rest_.column_range(aligned, rest_.columns - aligned);
    return taken;
  }
  const Tensor& rest() const { return rest_; }

 private:
  Tensor rest_;
};

int64_t tiles_of(const Attention& attention) {
  expect(attention.qkv.rows % tile_tokens == 0 && attention.scale > 0, "whole tiles of tokens, and a positive scale");
  expect(attention.heads.size <= 256 ||
             (attention.heads.size == wide_head_size && attention.qkv.type == DType::bf16 && attention.cap == 0),
         "heads that have kernels");
  return attention.qkv.rows / tile_tokens;
}

}  // namespace

void CudaBackend::attend(const Attention& attention) {
  const AttentionCard card = describe(gpu_, stream());
  const TileOrder order{Workspace(workspace_.get(), workspace_bytes).take_integers(tiles_of(attention)), {}, {}};
  order_tiles(card, attention, order);
  find_output(card, attention, order);
}

void CudaBackend::attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  const AttentionCard card = describe(gpu_, stream());
  Workspace workspace(workspace_.get(), workspace_bytes);
  const TileOrder order{workspace.take_integers(tiles_of(attention)), workspace.take_integers(tiles_of(attention)),
                        workspace.take_integers(attention.qkv.rows)};
  order_tiles(card, attention, order);
  find_query_gradient(card, attention, order, gradients);
  if (attention.heads.size == wide_head_size) return find_wide_key_value_gradient(card, attention, order, gradients);
  find_key_value_gradient(card, attention, order, gradients, workspace.rest());
}

}  // namespace pptrain::cuda
