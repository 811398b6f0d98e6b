#include "cuda_backend.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

__global__ void gains_kernel(Rows<const Half> weights, Rows<const Half> change, int columns,
                             Rows<const float> magnitudes, Rows<float> inverse_norms, Rows<float> factors) {
  float squares = 0;
  for_my_columns(columns, [&](int column) {
    const Vector sum = load(weights[blockIdx.x] + column) + load(change[blockIdx.x] + column);
    squares += sum_of(sum * sum);
  });
  squares = reduce_block(squares, Sum());
  if (threadIdx.x > 0) return;
  const float inverse = inverse_norms[0][blockIdx.x] = squares > 0 ? rsqrtf(squares) : 0;
  factors[0][blockIdx.x] = magnitudes[0][blockIdx.x] * inverse;
}

__global__ void amplify_kernel(Cells cells, Rows<const Half> input, Rows<const float> factors, Rows<Half> output) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store(output[row] + column, load(input[row] + column) * load(factors[0] + column));
}

constexpr unsigned strip_vectors = 4;
constexpr unsigned column_dot_threads = 256;

/// A block takes a strip of columns, in which each thread adds up every 64th row of one vector.
__global__ void column_dots_kernel(Rows<const Half> left, Rows<const Half> right, int rows, unsigned columns,
                                   Rows<const float> factors, Rows<float> sums) {
  const unsigned column = (blockIdx.x * strip_vectors + threadIdx.x % strip_vectors) * vector_size;
  Vector sum{};
  for (int row = threadIdx.x / strip_vectors; row < rows && column < columns;
       row += column_dot_threads / strip_vectors) {
    sum = sum + load(left[row] + column) * load(right[row] + column);
  }
  auto* by_thread = shared_memory<Vector>();
  by_thread[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= strip_vectors || column >= columns) return;
  for (unsigned other = threadIdx.x + strip_vectors; other < column_dot_threads; other += strip_vectors)
    sum = sum + by_thread[other];
  store(sums[0] + column, load(sums[0] + column) + sum * load(factors[0] + column));
}

}  // namespace

void CudaBackend::find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) {
  launch(gains_kernel, row_blocks("finding the gains", stream(), weights), weights, change, weights.columns,
         gains.magnitudes, gains.inverse_norms, gains.factors);
}

void CudaBackend::amplify(const Tensor& input, const Tensor& factors, const Tensor& output) {
  const Cells cells(input);
  launch(amplify_kernel, cells.shape("amplifying", stream()), cells, input, factors, output);
}

void CudaBackend::add_column_dots(const Tensor& left, const Tensor& right, const Tensor& factors, const Tensor& sums) {
  const auto strips = static_cast<unsigned>(divide_up(left.columns, int64_t{strip_vectors} * vector_size));
  launch(column_dots_kernel,
         {"adding up columns", stream(), strips, column_dot_threads, column_dot_threads * sizeof(Vector)}, left, right,
         left.rows, left.columns, factors, sums);
}

}  // namespace pptrain::cuda
