#include "cuda_backend.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

constexpr unsigned sum_threads = 256;
constexpr int64_t most_partial_sums = 1024;

__global__ void block_sums_kernel(const float* values, int64_t count, Summand summand, double* partial_sums) {
  double sum = 0;
  for (int64_t i = blockIdx.x * sum_threads + threadIdx.x; i < count; i += int64_t{gridDim.x} * sum_threads) {
    const double value = values[i];
    sum += summand == Summand::squares ? value * value : value;
  }
  sum = reduce_block(sum, Sum());
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

__global__ void total_kernel(const double* partial_sums, unsigned count, double* total) {
  double sum = 0;
  for (unsigned i = threadIdx.x; i < count; i += warp_size) sum += partial_sums[i];
  sum = reduce_lanes<warp_size>(sum, Sum());
  if (threadIdx.x == 0) *total += sum;
}

__global__ void update_kernel(int64_t count, Rows<float> master, Rows<float> gradient, Rows<float> mean,
                              Rows<float> variance, Rows<Half> working, AdamWStep step) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * vector_size;
  if (first >= count) return;
  const Vector gradients = load(gradient[0] + first);
  Vector weights = load(master[0] + first);
  Vector means = load(mean[0] + first);
  Vector variances = load(variance[0] + first);
#pragma unroll
  for (int i = 0; i < vector_size; ++i) step.apply(gradients[i], weights[i], means[i], variances[i]);
  store(master[0] + first, weights);
  store(working[0] + first, weights);
  store(mean[0] + first, means);
  store(variance[0] + first, variances);
  store(gradient[0] + first, Vector{});
}

}  // namespace

void CudaBackend::accumulate(const Tensor& values, Summand summand, const Tensor& total) {
  const auto blocks = static_cast<unsigned>(std::min(divide_up(values.columns, 16 * kibibyte), most_partial_sums));
  auto* partial_sums = reinterpret_cast<double*>(workspace_.get());
  launch(block_sums_kernel, {"summing parts", stream(), blocks, sum_threads, block_reduction_bytes},
         values.row<float>(), values.columns, summand, partial_sums);
  launch(total_kernel, {"summing", stream(), 1, warp_size}, partial_sums, blocks, total.row<double>());
}

void CudaBackend::update(const TrainedState& state, const AdamWStep& step) {
  launch(update_kernel, Cells(state.master).shape("updating the adapter", stream()), state.master.columns, state.master,
         state.gradient, state.mean, state.variance, state.working, step);
}

}  // namespace pptrain::cuda
