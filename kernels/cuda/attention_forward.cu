#include "attention_tiles.cuh"
#include "cuda_backend.hpp"

namespace pptrain::cuda {
namespace {

/// fp16 must also fit the 64 KiB of sm_75.
template <int size, bool is_f16>
using ForwardStream = TileStream<size, 1, size == 256 ? 16 : (size == 128 && is_f16 ? 32 : 64)>;

template <int size, bool is_f16>
__global__ void __launch_bounds__(most_attention_threads, 1)
    attend_kernel(AttentionInput input, Rows<Half> output, Rows<float> log_sum_exp) {
  using Stream = ForwardStream<size, is_f16>;
  using Scores = Accumulator<Stream::rows, is_f16>;
  const QueryBlock block(input);
  const Tile<size> queries = Stream::resident_tile(0);
  queries.start_loading(input.qkv, block.first, resident_rows(), block.head, input.head_size);

  // Scores are kept as powers of 2. The largest starts finite, so that a row that has seen no key yet makes no NaN.

  float largest[2] = {-1e30F, -1e30F};
  float sums[2] = {0, 0};
  Accumulator<size, is_f16> result;
  block.stream_keys<Stream>(input, [&](int first_key, const Tile<size>& keys, const Tile<size>& values) {
    Scores scores;
    scores.add_scores(queries.from(first_row_of_warp()), keys);
    float grown[2] = {largest[0], largest[1]};
    scores.for_each([&](float& score, int part, int i) {
      score = block.sees(i / 2, first_key + Scores::column_of(part, i)) ? input.score(score) * log2_e : -INFINITY;
      grown[i / 2] = fmaxf(grown[i / 2], score);
    });
    float shrink[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      grown[side] = reduce_lanes<4>(grown[side], Max());
      shrink[side] = ptx::exp2(largest[side] - grown[side]);
      largest[side] = grown[side];
      sums[side] *= shrink[side];
    }
    scores.for_each([&](float& score, int /*part*/, int i) {
      score = ptx::exp2(score - largest[i / 2]);
      sums[i / 2] += score;
    });
    result.for_each([&](float& value, int /*part*/, int i) { value *= shrink[i / 2]; });
    result.add_weighted(scores, values);
  });

  float inverse[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float sum = reduce_lanes<4>(sums[side], Sum());
    inverse[side] = 1.0F / sum;
    if (lane() % 4 == 0) log_sum_exp[block.head][block.query(side)] = largest[side] / log2_e + logf(sum);
  }
  result.for_each([&](float& value, int /*part*/, int i) { value *= inverse[i / 2]; });
  result.store_head(output, block.warp_first, block.head, input.head_size, 1);
}

}  // namespace

void CudaBackend::attend(const Attention& attention) {
  const AttentionInput input(attention);
  visit_tile_types(attention, [&](auto size, auto is_f16) {
    using Stream = ForwardStream<decltype(size)::value, decltype(is_f16)::value>;
    launch(attend_kernel<decltype(size)::value, decltype(is_f16)::value>,
           Stream::shape("attending", stream(), input.query_heads, input.tokens, most_shared_bytes()), input,
           attention.output, attention.log_sum_exp);
  });
}

}  // namespace pptrain::cuda
