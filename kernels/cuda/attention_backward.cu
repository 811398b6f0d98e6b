// One kernel keeps queries and the other keeps keys. Each output then has one owner, so there are no atomics and the
// result repeats to the bit, for seven products in place of five.

#include "attention_tiles.cuh"
#include "cuda_backend.hpp"

namespace pptrain::cuda {
namespace {

constexpr int streamed_rows = 32;  // with 64, the sums would not fit the registers

template <int size>
using BackwardStream = TileStream<size, 2, streamed_rows>;
using Scores = Sums<streamed_rows>;

/// Also writes `expected`: each query's output times its gradient, the mean that softmax's gradient subtracts.
template <int size>
__global__ void __launch_bounds__(attention_threads, 1)
    query_gradient_kernel(AttentionInput input, Rows<const Bf16> output, Rows<const Bf16> output_gradient,
                          Rows<const float> log_sums, Rows<float> expected, Rows<Bf16> qkv_gradient) {
  const QueryBlock block(input);
  const Tile<size> queries = BackwardStream<size>::resident_tile(0);
  const Tile<size> incoming = BackwardStream<size>::resident_tile(1);
  queries.template start_loading<resident_rows>(input.qkv, block.first, block.head);
  incoming.template start_loading<resident_rows>(output_gradient, block.first, block.head);

  float log_sum[2];
  float mean[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = block.query(side);
    float sum = 0;
    for (int column = block.head * size + lane() % 4 * vector_size; column < (block.head + 1) * size;
         column += 4 * vector_size) {
      sum += dot(load(output[query] + column), load(output_gradient[query] + column));
    }
    mean[side] = reduce_lanes<4>(sum, Sum());
    log_sum[side] = log_sums[block.head][query];
    if (lane() % 4 == 0) expected[block.head][query] = mean[side];
  }

  Sums<size> result;
  block.stream_keys<size, 2, streamed_rows>(
      input, [&](int first_key, const Tile<size>& keys, const Tile<size>& values) {
        Scores scores;
        Scores gradients;
        scores.add_scores(queries.from(first_row_of_warp()), keys);
        gradients.add_scores(incoming.from(first_row_of_warp()), values);
        gradients.for_each([&](float& gradient, int part, int i) {
          const float weight = exponential(scores.values[part][i] * input.scale - log_sum[i / 2]);
          gradient = block.sees(i / 2, first_key + Scores::column_of(part, i)) ? weight * (gradient - mean[i / 2]) : 0;
        });
        result.add_weighted(gradients, keys);
      });
  result.store_head(qkv_gradient, block.warp_first, block.head, input.scale);
}

/// The first tile from `first_tile` on in which no query sees a key up to `last_key`.
PPTRAIN_DEVICE int end_of_queries(const AttentionInput& input, int first_tile, int last_key) {
  int end = input.tokens / streamed_rows;
  while (first_tile < end) {
    const int middle = (first_tile + end) / 2;
    if (sequence_start(input.positions, middle * streamed_rows) > last_key) {
      end = middle;
    } else {
      first_tile = middle + 1;
    }
  }
  return end;
}

/// Scores are transposed here: a row is a key. It passes the queries of every head that shares the block's keys.
template <int size>
__global__ void __launch_bounds__(attention_threads, 1)
    key_value_gradient_kernel(AttentionInput input, Rows<const Bf16> output_gradient, Rows<const float> log_sums,
                              Rows<const float> expected, Rows<Bf16> qkv_gradient) {
  const int key_head = input.query_heads + static_cast<int>(blockIdx.x);
  const int first_key = static_cast<int>(blockIdx.y) * resident_rows;
  const int warp_key = first_key + first_row_of_warp();
  const Tile<size> keys = BackwardStream<size>::resident_tile(0);
  const Tile<size> values = BackwardStream<size>::resident_tile(1);
  keys.template start_loading<resident_rows>(input.qkv, first_key, key_head);
  values.template start_loading<resident_rows>(input.qkv, first_key, key_head + input.key_heads);

  const int first_tile = first_key / streamed_rows;
  const int tiles = end_of_queries(input, first_tile, first_key + resident_rows - 1) - first_tile;
  const auto head_of = [&](int turn) { return static_cast<int>(blockIdx.x) * input.group() + turn / tiles; };
  const auto first_query_of = [&](int turn) { return first_key + turn % tiles * streamed_rows; };

  Sums<size> key_result;
  Sums<size> value_result;
  const auto start_loading = [&](int turn, const Tile<size>& queries, const Tile<size>& incoming) {
    queries.template start_loading<streamed_rows>(input.qkv, first_query_of(turn), head_of(turn));
    incoming.template start_loading<streamed_rows>(output_gradient, first_query_of(turn), head_of(turn));
  };
  const auto use = [&](int turn, const Tile<size>& queries, const Tile<size>& incoming) {
    const int head = head_of(turn);
    const int first_query = first_query_of(turn);
    if (first_query + streamed_rows <= warp_key) return;
    if (sequence_start(input.positions, first_query) >= warp_key + warp_rows) return;
    Scores weights;
    weights.add_scores(keys.from(first_row_of_warp()), queries);
    weights.for_each([&](float& score, int part, int i) {
      const int query = first_query + Scores::column_of(part, i);
      const int key = warp_key + Scores::row_of(i / 2);
      const float weight = exponential(score * input.scale - log_sums[head][query]);
      // One unsigned comparison tests both ends: the key is at most the query, and within its sequence.
      score = static_cast<uint32_t>(query - key) <= static_cast<uint32_t>(input.positions[query]) ? weight : 0;
    });
    value_result.add_weighted(weights, incoming);
    Scores gradients;
    gradients.add_scores(values.from(first_row_of_warp()), incoming);
    gradients.for_each([&](float& gradient, int part, int i) {
      gradient = weights.values[part][i] * (gradient - expected[head][first_query + Scores::column_of(part, i)]);
    });
    key_result.add_weighted(gradients, queries);
  };
  BackwardStream<size>::run(tiles * input.group(), start_loading, use);
  key_result.store_head(qkv_gradient, warp_key, key_head, input.scale);
  value_result.store_head(qkv_gradient, warp_key, key_head + input.key_heads, 1);
}

template <int size>
void launch_backward(const Attention& attention, const AttentionGradients& gradients, cudaStream_t stream) {
  const AttentionInput input(attention);
  launch(query_gradient_kernel<size>,
         input.shape("finding the queries' gradient", stream, input.query_heads, BackwardStream<size>::bytes), input,
         attention.output.values, gradients.output.sum, attention.log_sums, gradients.scratch, gradients.qkv);
  launch(key_value_gradient_kernel<size>,
         input.shape("finding the keys' gradient", stream, input.key_heads, BackwardStream<size>::bytes), input,
         gradients.output.sum, attention.log_sums, gradients.scratch, gradients.qkv);
}

}  // namespace

void CudaBackend::attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  (attention.heads.size == 64 ? launch_backward<64> : launch_backward<128>)(attention, gradients, stream());
}

}  // namespace pptrain::cuda
