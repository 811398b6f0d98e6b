// One kernel keeps queries and the other keeps keys. Each output then has one owner, so there are no atomics and the
// result repeats to the bit, for seven products in place of five.

#include "attention_tiles.cuh"
#include "cuda_backend.hpp"

namespace pptrain::cuda {
namespace {

/// With more rows, the sums would not fit the registers. On sm_75, copies need some too.
template <int size, bool is_f16>
using BackwardStream = TileStream<size, 2, size == 256 || (size == 128 && is_f16) ? 16 : 32>;

/// Nor would the keys' and values' gradients of a wide head, so two blocks share its columns.
template <int size>
constexpr int column_parts = size == 256 ? 2 : 1;

/// Also writes `expected`: each query's output times its gradient, the mean that softmax's gradient subtracts.
template <int size, bool is_f16>
__global__ void __launch_bounds__(most_attention_threads, 1)
    query_gradient_kernel(AttentionInput input, Rows<const Half> output, Rows<const Half> output_gradient,
                          Rows<const float> log_sum_exp, Rows<float> expected, Rows<Half> query_gradient) {
  using Scores = Accumulator<BackwardStream<size, is_f16>::rows, is_f16>;
  const QueryBlock block(input);
  const Tile<size> queries = BackwardStream<size, is_f16>::resident_tile(0);
  const Tile<size> incoming = BackwardStream<size, is_f16>::resident_tile(1);
  queries.start_loading(input.qkv, block.first, resident_rows(), block.head, input.head_size);
  incoming.start_loading(output_gradient, block.first, resident_rows(), block.head, input.head_size);

  float log_sum[2];
  float mean[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = block.query(side);
    float sum = 0;
    for (int column = block.head * input.head_size + lane() % 4 * vector_size;
         column < (block.head + 1) * input.head_size; column += 4 * vector_size) {
      sum += sum_of(load(output[query] + column) * load(output_gradient[query] + column));
    }
    mean[side] = reduce_lanes<4>(sum, Sum());
    log_sum[side] = log_sum_exp[block.head][query];
    if (lane() % 4 == 0) expected[block.head][query] = mean[side];
  }

  Accumulator<size, is_f16> result;
  block.stream_keys<BackwardStream<size, is_f16>>(
      input, [&](int first_key, const Tile<size>& keys, const Tile<size>& values) {
        Scores scores;
        Scores gradients;
        scores.add_scores(queries.from(first_row_of_warp()), keys);
        gradients.add_scores(incoming.from(first_row_of_warp()), values);
        gradients.for_each([&](float& gradient, int part, int i) {
          const float weight = exponential(input.score(scores.values[part][i]) - log_sum[i / 2]);
          gradient = block.sees(i / 2, first_key + Scores::column_of(part, i))
                         ? input.uncapped(weight * (gradient - mean[i / 2]), weight, log_sum[i / 2])
                         : 0;
        });
        result.add_weighted(gradients, keys);
      });
  result.store_head(query_gradient, block.warp_first, block.head, input.head_size, input.scale);
}

/// The first tile from `first_tile` on in which no query sees a key up to `last_key`.
template <int streamed_rows>
PPTRAIN_DEVICE int end_of_queries(const AttentionInput& input, int first_tile, int last_key) {
  int end = input.tokens / streamed_rows;
  while (first_tile < end) {
    const int middle = (first_tile + end) / 2;
    if (input.first_key(middle * streamed_rows) > last_key) {
      end = middle;
    } else {
      first_tile = middle + 1;
    }
  }
  return end;
}

/// Scores are transposed here: a row is a key. It passes the queries of every head that shares the block's keys.
template <int size, bool is_f16>
__global__ void __launch_bounds__(most_attention_threads, 1)
    key_value_gradient_kernel(AttentionInput input, Rows<const Half> output_gradient, Rows<const float> log_sum_exp,
                              Rows<const float> expected, Rows<Half> key_value_gradient) {
  constexpr int streamed_rows = BackwardStream<size, is_f16>::rows;
  constexpr int columns = size / column_parts<size>;
  using Scores = Accumulator<streamed_rows, is_f16>;
  const int key_head = static_cast<int>(blockIdx.x) / column_parts<size>;
  const int first_column = static_cast<int>(blockIdx.x) % column_parts<size> * columns;
  const int first_key = static_cast<int>(blockIdx.y) * resident_rows();
  const int warp_key = first_key + first_row_of_warp();
  const Tile<size> keys = BackwardStream<size, is_f16>::resident_tile(0);
  const Tile<size> values = BackwardStream<size, is_f16>::resident_tile(1);
  keys.start_loading(input.qkv, first_key, resident_rows(), input.query_heads + key_head, input.head_size);
  values.start_loading(input.qkv, first_key, resident_rows(), input.query_heads + input.key_heads + key_head,
                       input.head_size);

  const int first_tile = first_key / streamed_rows;
  const int tiles = end_of_queries<streamed_rows>(input, first_tile, first_key + resident_rows() - 1) - first_tile;
  const auto head_of = [&](int turn) { return key_head * input.group() + turn / tiles; };
  const auto first_query_of = [&](int turn) { return first_key + turn % tiles * streamed_rows; };

  Accumulator<columns, is_f16> key_result;
  Accumulator<columns, is_f16> value_result;
  const auto start_loading = [&](int turn, const Tile<size>& queries, const Tile<size>& incoming) {
    queries.start_loading(input.qkv, first_query_of(turn), streamed_rows, head_of(turn), input.head_size);
    incoming.start_loading(output_gradient, first_query_of(turn), streamed_rows, head_of(turn), input.head_size);
  };
  const auto use = [&](int turn, const Tile<size>& queries, const Tile<size>& incoming) {
    const int head = head_of(turn);
    const int first_query = first_query_of(turn);
    if (first_query + streamed_rows <= warp_key) return;
    if (input.first_key(first_query) >= warp_key + warp_rows) return;
    Scores weights;
    weights.add_scores(keys.from(first_row_of_warp()), queries);
    weights.for_each([&](float& score, int part, int i) {
      const int query = first_query + Scores::column_of(part, i);
      const int key = warp_key + Scores::row_of(i / 2);
      const float weight = exponential(input.score(score) - log_sum_exp[head][query]);
      // One unsigned comparison tests both ends: the key is at most the query, and within its sequence.
      score = static_cast<uint32_t>(query - key) <= static_cast<uint32_t>(input.reach(query)) ? weight : 0;
    });
    value_result.add_weighted(weights, incoming, first_column);
    Scores gradients;
    gradients.add_scores(values.from(first_row_of_warp()), incoming);
    gradients.for_each([&](float& gradient, int part, int i) {
      const int query = first_query + Scores::column_of(part, i);
      const float weight = weights.values[part][i];
      gradient = input.uncapped(weight * (gradient - expected[head][query]), weight, log_sum_exp[head][query]);
    });
    key_result.add_weighted(gradients, queries, first_column);
  };
  BackwardStream<size, is_f16>::run(tiles * input.group(), start_loading, use);
  key_result.store_head(key_value_gradient, warp_key, key_head, input.head_size, input.scale, first_column);
  value_result.store_head(key_value_gradient, warp_key, key_head + input.key_heads, input.head_size, 1, first_column);
}

template <int size, bool is_f16>
void launch_backward(const Attention& attention, const AttentionGradients& gradients, cudaStream_t stream,
                     size_t most_shared) {
  const auto shape = [&](const char* name, int blocks_across) {
    return BackwardStream<size, is_f16>::shape(name, stream, blocks_across, static_cast<int>(attention.qkv.rows),
                                               most_shared);
  };
  const int64_t queries = attention.heads.query_width();
  launch(query_gradient_kernel<size, is_f16>, shape("finding the queries' gradient", attention.heads.query_heads),
         AttentionInput(attention), attention.output, gradients.output, attention.log_sum_exp, gradients.scratch,
         gradients.qkv.column_range(0, queries));
  launch(key_value_gradient_kernel<size, is_f16>,
         shape("finding the keys' gradient", attention.heads.key_heads * column_parts<size>), AttentionInput(attention),
         gradients.output, attention.log_sum_exp, gradients.scratch,
         gradients.qkv.column_range(queries, gradients.qkv.columns - queries));
}

}  // namespace

void CudaBackend::attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  visit_tile_types(attention, [&](auto size, auto is_f16) {
    launch_backward<decltype(size)::value, decltype(is_f16)::value>(attention, gradients, stream(),
                                                                    most_shared_bytes());
  });
}

}  // namespace pptrain::cuda
