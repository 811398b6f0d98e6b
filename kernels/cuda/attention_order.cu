// Blocks start in the order of their numbers. If a heavy tile came last, one SM would work on it while the rest idle.

#include "attention_input.cuh"

namespace pptrain::cuda {
namespace {

PPTRAIN_DEVICE int last_query_that_sees(const Visibility& visibility, int key) {
  int last = key;
  for (int end = visibility.tokens; last + 1 < end;) {
    const int middle = (last + end) / 2;
    if (visibility.first_key(middle) <= key) {
      last = middle;
    } else {
      end = middle;
    }
  }
  return last;
}

/// The block counts the tiles that go before its own.
template <class Work>
PPTRAIN_DEVICE void place_own_tile(int32_t* order, const Work& work_of) {
  const auto own = static_cast<int>(blockIdx.x);
  const int own_work = work_of(own * tile_tokens);
  int before = 0;
  for (auto tile = static_cast<int>(threadIdx.x); tile < static_cast<int>(gridDim.x); tile += tile_tokens) {
    const int work = work_of(tile * tile_tokens);
    if (work > own_work || (work == own_work && tile < own)) ++before;
  }
  before = reduce_block(before, Sum());
  if (threadIdx.x == 0) order[before] = own;
}

/// A block for each tile, and a thread for each token.
__global__ void order_kernel(Visibility visibility, Rows<int32_t> query_tiles, Rows<int32_t> key_tiles,
                             Rows<int32_t> last_queries) {
  place_own_tile(query_tiles.data, [&](int first) { return visibility.reach(first); });
  if (key_tiles.data == nullptr) return;
  place_own_tile(key_tiles.data,
                 [&](int first) { return last_query_that_sees(visibility, first + tile_tokens - 1) - first; });
  const auto key = static_cast<int>(blockIdx.x * tile_tokens + threadIdx.x);
  last_queries.data[key] = last_query_that_sees(visibility, key);
}

}  // namespace

void order_tiles(const AttentionCard& card, const Attention& attention, const TileOrder& order) {
  launch(order_kernel,
         {"ordering attention's tiles", card.stream, static_cast<unsigned>(order.query_tiles.columns), tile_tokens,
          block_reduction_bytes},
         Visibility(attention), order.query_tiles, order.key_tiles, order.last_queries);
}

}  // namespace pptrain::cuda
