#include "attention_tiles.cuh"
#include "cuda_backend.hpp"

namespace pptrain::cuda {
namespace {

constexpr int key_rows = 64;

template <int size>
using ForwardStream = TileStream<size, 1, key_rows>;

template <int size>
__global__ void __launch_bounds__(attention_threads, 1)
    attend_kernel(AttentionInput input, Rows<Bf16> output, Rows<float> log_sums) {
  const QueryBlock block(input);
  const Tile<size> queries = ForwardStream<size>::resident_tile(0);
  queries.template start_loading<resident_rows>(input.qkv, block.first, block.head);

  // Scores are kept as powers of 2. The largest starts finite, so that a row that has seen no key yet makes no NaN.
  const float scale = input.scale * log2_e;
  float largest[2] = {-1e30F, -1e30F};
  float sums[2] = {0, 0};
  Sums<size> result;
  block.stream_keys<size, 1, key_rows>(input, [&](int first_key, const Tile<size>& keys, const Tile<size>& values) {
    Sums<key_rows> scores;
    scores.add_scores(queries.from(first_row_of_warp()), keys);
    float grown[2] = {largest[0], largest[1]};
    scores.for_each([&](float& score, int part, int i) {
      score = block.sees(i / 2, first_key + Sums<key_rows>::column_of(part, i)) ? score * scale : -INFINITY;
      grown[i / 2] = fmaxf(grown[i / 2], score);
    });
    float shrink[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      grown[side] = reduce_lanes<4>(grown[side], Largest());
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
    if (lane() % 4 == 0) log_sums[block.head][block.query(side)] = largest[side] / log2_e + logf(sum);
  }
  result.for_each([&](float& value, int /*part*/, int i) { value *= inverse[i / 2]; });
  result.store_head(output, block.warp_first, block.head, 1);
}

template <int size>
void launch_attend(const Attention& attention, cudaStream_t stream) {
  const AttentionInput input(attention);
  launch(attend_kernel<size>, input.shape("attending", stream, input.query_heads, ForwardStream<size>::bytes), input,
         attention.output.values, attention.log_sums);
}

}  // namespace

void CudaBackend::attend(const Attention& attention) {
  (attention.heads.size == 64 ? launch_attend<64> : launch_attend<128>)(attention, stream());
}

}  // namespace pptrain::cuda
