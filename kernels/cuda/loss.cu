#include <cfloat>

#include "cuda_backend.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

__global__ void gather_kernel(Cells cells, Rows<const Half> all, Rows<const int32_t> indices, Rows<Half> picked) {
  const auto [row, column, exists] = cells.mine();
  if (exists)
    store_bits(&picked[row][column], indices[0][row] < 0 ? uint4{} : load_bits(&all[indices[0][row]][column]));
}

__global__ void scatter_kernel(Cells cells, Rows<const Half> picked, Rows<const int32_t> indices, Rows<Half> all) {
  const auto [row, column, exists] = cells.mine();
  if (exists && indices[0][row] >= 0) store_bits(&all[indices[0][row]][column], load_bits(&picked[row][column]));
}

__global__ void cross_entropy_kernel(Rows<const Half> logits, int columns, int vocabulary, float cap,
                                     Rows<const int32_t> labels, float gradient_scale, Rows<const float> weights,
                                     Rows<Half> gradient, Rows<float> losses) {
  const int label = labels[0][blockIdx.x];
  if (label == ignored_label) {
    for_my_columns(columns, [&](int column) { store(gradient[blockIdx.x] + column, {}); });
    if (threadIdx.x == 0) losses[0][blockIdx.x] = 0;
    return;
  }
  const auto read = [&](int column) {
    const Vector stored = load(logits[blockIdx.x] + column);
    return make_vector([&](int i) { return column + i < vocabulary ? capped(stored[i], cap) : -INFINITY; });
  };
  const float chosen = capped(load_one(logits[blockIdx.x] + label), cap);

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
  const float largest = reduce_block(own_largest, Max());
  const float log_sum = largest + logf(reduce_block(own_sum * exponential(own_largest - largest), Sum()));

  if (threadIdx.x == 0) losses[0][blockIdx.x] = log_sum - chosen;
  for_my_columns(columns, [&](int column) {
    const Vector values = read(column);
    const Vector errors = make_vector([&](int i) {
      const float error = exponential(values[i] - log_sum) - (column + i == label ? 1.0F : 0.0F);
      return cap == 0 || error == 0 ? error : error * slope_of_cap(values[i], cap);
    });
    store(gradient[blockIdx.x] + column,
          errors * (weights.data ? gradient_scale * weights[0][blockIdx.x] : gradient_scale));
  });
}

}  // namespace

void CudaBackend::gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) {
  const Cells cells(picked);
  launch(gather_kernel, cells.shape("gathering rows", stream()), cells, all, indices, picked);
}

void CudaBackend::scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) {
  const Cells cells(picked);
  launch(scatter_kernel, cells.shape("scattering rows", stream()), cells, picked, indices, all);
}

void CudaBackend::cross_entropy(const CrossEntropy& loss) {
  launch(cross_entropy_kernel, row_blocks("computing the loss", stream(), loss.logits), loss.logits,
         loss.logits.columns, loss.vocabulary, loss.cap, loss.labels, loss.gradient_scale, loss.weights, loss.logits,
         loss.losses);
}

}  // namespace pptrain::cuda
