// Attention for sampling. A warp takes one head of one query and walks the cache; the weights take far longer.

#include "attention_input.cuh"
#include "cuda_backend.hpp"

namespace pptrain::cuda {
namespace {

__global__ void attend_cached_kernel(AttentionInput input, Rows<const Half> cache, Rows<Half> output) {
  const auto query = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  constexpr int parts = wide_head_size / (warp_size * vector_size);
  const auto column_of = [](int part) { return (part * warp_size + lane()) * vector_size; };
  const auto head_in = [&](Place<const Half> row, int index, int part) {
    return column_of(part) < input.head_size ? load(row + (index * input.head_size + column_of(part))) : Vector{};
  };
  Vector own[parts];
#pragma unroll
  for (int part = 0; part < parts; ++part) own[part] = head_in(input.qkv[query], head, part);
  float largest = fmaxf(input.sink(head), least_exponent);
  float sum = ptx::exp2(input.sink(head) - largest);
  Vector result[parts] = {};
  const int last = input.positions[0][query];
  for (int key = last - input.reach(query); key <= last; ++key) {
    float product = 0;
#pragma unroll
    for (int part = 0; part < parts; ++part)
      product += sum_of(own[part] * head_in(cache[key], head / input.group, part));
    product = reduce_lanes<warp_size>(product, Sum());
    const float exponent = (input.squash_factor == 0 ? product : input.squashed(product)) * input.score_to_exponent;
    const float grown = fmaxf(largest, exponent);
    const float shrink = ptx::exp2(largest - grown);
    const float weight = ptx::exp2(exponent - grown);
    sum = sum * shrink + weight;
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      result[part] = result[part] * shrink + head_in(cache[key], input.key_heads + head / input.group, part) * weight;
    }
    largest = grown;
  }
#pragma unroll
  for (int part = 0; part < parts; ++part) {
    const int column = column_of(part);
    if (column < input.head_size) store(output[query] + (head * input.head_size + column), result[part] * (1 / sum));
  }
}

}  // namespace

void CudaBackend::attend_cached(const Attention& attention, const Tensor& cache) {
  const AttentionInput input(attention);
  launch(attend_cached_kernel, {"attending to the cache", stream(), dim3(input.tokens, input.query_heads), warp_size},
         input, cache, attention.output);
}

}  // namespace pptrain::cuda
