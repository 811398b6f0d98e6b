// Attention for sampling. A warp takes one head of one query and walks the cache; the weights take far longer.

#include "attention_input.cuh"
#include "cuda_backend.hpp"

namespace pptrain::cuda {
namespace {

__global__ void attend_cached_kernel(AttentionInput input, Rows<const Half> cache, Rows<Half> output) {
  const auto query = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  const int column = lane() * vector_size;
  const auto head_in = [&](Place<const Half> row, int index) {
    return column < input.head_size ? load(row + (index * input.head_size + column)) : Vector{};
  };
  const Vector own = head_in(input.qkv[query], head);
  float largest = -1e30F;
  float sum = 0;
  Vector result{};
  const int last = input.positions[0][query];
  for (int key = last - input.reach(query); key <= last; ++key) {
    const float product = reduce_lanes<warp_size>(sum_of(own * head_in(cache[key], head / input.group)), Sum());
    const float exponent = (input.squash_factor == 0 ? product : input.squashed(product)) * input.score_to_exponent;
    const float grown = fmaxf(largest, exponent);
    const float shrink = ptx::exp2(largest - grown);
    const float weight = ptx::exp2(exponent - grown);
    sum = sum * shrink + weight;
    result = result * shrink + head_in(cache[key], input.key_heads + head / input.group) * weight;
    largest = grown;
  }
  if (column < input.head_size) store(output[query] + (head * input.head_size + column), result * (1 / sum));
}

}  // namespace

void CudaBackend::attend_cached(const Attention& attention, const Tensor& cache) {
  const AttentionInput input(attention);
  launch(attend_cached_kernel, {"attending to the cache", stream(), dim3(input.tokens, input.query_heads), warp_size},
         input, cache, attention.output);
}

}  // namespace pptrain::cuda
