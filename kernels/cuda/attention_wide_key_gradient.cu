// The keys' and values' gradients for heads of 512. Shared memory holds only two stages of them, which is too few for
// the staggered pairs of the narrower heads. So a warp keeps its part of both K and V, and sums that of dK and dV.

#include "attention_tiles.cuh"

namespace pptrain::cuda {
namespace {

/// Each team keeps 16 keys, and 16 queries of one head pass in a turn. Shared memory has two stages of queries and
/// their outputs' gradients, and then the teams' exchanges. On their way in and out, the kept rows borrow all but the
/// first stage.
struct WideKeyTiling {
  static constexpr int teams = 2;
  static constexpr int keys = teams * fragment_rows;
  static constexpr int threads = teams * WideHead::parts * warp_size;
  static constexpr int tile_bytes = fragment_rows * WideHead::row_bytes;
  static constexpr int stage_bytes = 2 * tile_bytes;
  static constexpr int exchange_bytes = threads * sizeof(Sums<WideHead, fragment_rows, fragment_rows>);
  static constexpr int shared_bytes = stage_bytes + 2 * teams * tile_bytes;
};

/// A block's turns go from the first query that sees its keys to the last, through the group's heads at each step.
__global__ void __launch_bounds__(WideKeyTiling::threads, 1)
    wide_key_gradient_kernel(const AttentionInput input, Rows<const int32_t> tile_order,
                             Rows<const int32_t> last_queries, Rows<const Half> output_gradient,
                             Rows<const float> log_sum_exp, Rows<const float> deltas, Rows<Half> gradient) {
  using Tiling = WideKeyTiling;
  using Scores = Sums<WideHead, fragment_rows, fragment_rows>;
  if (!WideHead::runs_here()) return;
  constexpr int blocks_in_tile = tile_tokens / Tiling::keys;
  const int block_key = uniform(tile_order.data[blockIdx.y / blocks_in_tile]) * tile_tokens +
                        static_cast<int>(blockIdx.y % blocks_in_tile) * Tiling::keys;
  const int last_query = uniform(last_queries.data[block_key + Tiling::keys - 1]);
  const auto key_head = static_cast<int>(blockIdx.x);
  const int first_head = key_head * input.group;
  const int own_warp = uniform(warp());
  const int team = own_warp / WideHead::parts;
  const int first_key = block_key + team * fragment_rows;
  const int first_column = own_warp % WideHead::parts * WideHead::width;

  const auto own_rows = [&](const auto& tensor, int head) {
    return HeadRows(tensor, first_key, head, wide_head_size).from_column(first_column);
  };
  const auto start_keeping = [&](int index) {
    const int tile = Tiling::stage_bytes + (index * Tiling::teams + team) * Tiling::tile_bytes;
    return KeptRows<WideHead, fragment_rows, true>(
        start_of_shared() + tile + 2 * first_column,
        own_rows(input.qkv, input.query_heads + index * input.key_heads + key_head),
        start_of_shared() + 2 * Tiling::stage_bytes + index * Tiling::exchange_bytes);
  };
  const auto start_loading = [&](uint32_t stage, int query, int head) {
    start_loading_wide_stage(start_of_shared() + stage, own_warp, {input.qkv, query, head, wide_head_size},
                             {output_gradient, query, head, wide_head_size});
    commit_copies();
  };
  auto keys = start_keeping(0);
  auto values = start_keeping(1);
  start_loading(0, block_key, first_head);
  keys.settle();
  values.settle();

  Sums<WideHead, fragment_rows, WideHead::width> key_sums;
  Sums<WideHead, fragment_rows, WideHead::width> value_sums;
  uint32_t stage = 0;
  for (int query = block_key, head = first_head; query <= last_query; stage ^= Tiling::stage_bytes) {
    const bool is_last_head = head + 1 == first_head + input.group;
    const int next_query = is_last_head ? query + fragment_rows : query;
    const int next_head = is_last_head ? first_head : head + 1;
    await_copies();
    __syncthreads();  // this stage has arrived, and nobody still uses the other or the exchanges
    if (next_query <= last_query) start_loading(stage ^ Tiling::stage_bytes, next_query, next_head);
    const HeadTile<WideHead> queries{start_of_shared() + stage + 2 * first_column};
    const HeadTile<WideHead> incoming{queries.address + Tiling::tile_bytes};
    float of_queries[Scores::own_columns];  // loaded before the products that hide their latency
    const auto load_of_queries = [&](const Rows<const float>& numbers) {
#pragma unroll
      for (int column = 0; column < Scores::own_columns; ++column) {
        of_queries[column] = numbers[head][query + Scores::column_in_warp(column)];
      }
    };

    load_of_queries(log_sum_exp);
    Scores weights = keys.times<fragment_rows>(queries);
#pragma unroll
    for (int row = 0; row < Scores::own_rows; ++row) {
      const int key = first_key + Scores::row_in_warp(row);
      weights.mask(row, key - query, last_queries.data[key] - key);
    }
    weights.for_each([&](float& score, int /*row*/, int column) {
      score = ptx::exp2(fmaf(score, input.score_to_exponent, -log2_e * of_queries[column]));
    });
    load_of_queries(deltas);
    value_sums.add_weighted(Scores::rounded(0, [&](int row, int column) { return weights.at(row, column); }), incoming,
                            0);
    Scores weight_gradients = values.times<fragment_rows>(incoming);
    const auto gradient_at = [&](int row, int column) {
      return weights.at(row, column) * (weight_gradients.at(row, column) - of_queries[column]);
    };
    key_sums.add_weighted(Scores::rounded(0, gradient_at), queries, 0);
    query = next_query;
    head = next_head;
  }
  __syncthreads();
  key_sums.store(own_rows(gradient, key_head), input.scale, keys.tile);
  value_sums.store(own_rows(gradient, input.key_heads + key_head), 1, values.tile);
}

}  // namespace

void find_wide_key_value_gradient(const AttentionCard& card, const Attention& attention, const TileOrder& order,
                                  const AttentionGradients& gradients) {
  const HeadShape& heads = attention.heads;
  launch(wide_key_gradient_kernel,
         {"finding the keys' gradient", card.stream, dim3(heads.key_heads, attention.qkv.rows / WideKeyTiling::keys),
          WideKeyTiling::threads, WideKeyTiling::shared_bytes},
         AttentionInput(attention), order.key_tiles, order.last_queries, gradients.output, attention.log_sum_exp,
         gradients.scratch, gradients.qkv.column_range(heads.query_width(), 2 * heads.key_width()));
}

}  // namespace pptrain::cuda
