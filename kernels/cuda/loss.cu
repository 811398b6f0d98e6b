#include <cfloat>

#include "cuda_backend.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

__global__ void gather_kernel(Cells cells, Rows<const Bf16> all, const int32_t* indices, Rows<Bf16> picked) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store_bits(picked[row] + column, indices[row] < 0 ? uint4{} : load_bits(all[indices[row]] + column));
}

__global__ void scatter_kernel(Cells cells, Rows<const Bf16> picked, const int32_t* indices, Rows<Bf16> all) {
  const auto [row, column, exists] = cells.mine();
  if (exists && indices[row] >= 0) store_bits(all[indices[row]] + column, load_bits(picked[row] + column));
}

__global__ void cross_entropy_kernel(Rows<Bf16> all_logits, int columns, int vocabulary, const int32_t* labels,
                                     float gradient_scale, float* losses) {
  Bf16* logits = all_logits[blockIdx.x];
  const int label = labels[blockIdx.x];
  if (label == ignored_label) {
    for_my_columns(columns, [&](int column) { store_bits(logits + column, uint4{}); });
    if (threadIdx.x == 0) losses[blockIdx.x] = 0;
    return;
  }
  const auto read = [&](int column) {
    const Vector stored = load(logits + column);
    return make_vector([&](int i) { return column + i < vocabulary ? stored[i] : -INFINITY; });
  };
  const float chosen = __bfloat162float(logits[label]);

  // One pass finds the largest logit and the sum, which is rescaled whenever the largest grows.
  float own_largest = -FLT_MAX;
  float own_sum = 0;
  for_my_columns(columns, [&](int column) {
    const Vector values = read(column);
    const float before = own_largest;
#pragma unroll
    for (const float value : values.values) own_largest = fmaxf(own_largest, value);
    own_sum *= exponential(before - own_largest);
#pragma unroll
    for (const float value : values.values) own_sum += exponential(value - own_largest);
  });
  const float largest = reduce_block(own_largest, Largest());
  const float log_sum = largest + logf(reduce_block(own_sum * exponential(own_largest - largest), Sum()));

  if (threadIdx.x == 0) losses[blockIdx.x] = log_sum - chosen;
  for_my_columns(columns, [&](int column) {
    const Vector values = read(column);
    const auto error = [&](int i) { return exponential(values[i] - log_sum) - (column + i == label ? 1.0F : 0.0F); };
    store(logits + column, make_vector(error) * gradient_scale);
  });
}

}  // namespace

void CudaBackend::gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) {
  const Cells cells(picked);
  launch(gather_kernel, cells.shape("gathering rows", stream()), cells, all, indices.row<int32_t>(), picked);
}

void CudaBackend::scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) {
  const Cells cells(picked);
  launch(scatter_kernel, cells.shape("scattering rows", stream()), cells, picked, indices.row<int32_t>(), all);
}

void CudaBackend::cross_entropy(const CrossEntropy& loss) {
  launch(cross_entropy_kernel, row_blocks("computing the loss", stream(), loss.logits), loss.logits,
         loss.logits.columns, loss.vocabulary, loss.labels.row<int32_t>(), loss.gradient_scale,
         loss.losses.row<float>());
}

}  // namespace pptrain::cuda
