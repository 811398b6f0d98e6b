#include "partial_sums.hpp"
#include "strips.cuh"

namespace pptrain::cuda {
namespace {

constexpr int summing_threads = 128;
constexpr int lanes_per_row = group_ranks / 4;
constexpr int most_matrices = 2 * most_deltas;

struct MatrixParts {
  Rows<const float> parts;
  int count = 0;
  int rows = 0;
  int ranks = 0;
  Rows<Half> replaced;
  Rows<const float> before;
  Rows<float> added;
};

struct RowParts {
  int rows;
  int strips;
  Rows<const float> absmax_parts;
  Rows<float> absmax;
  Rows<const float> sum_parts;
  Rows<float> sums;
  float norm_width;
  float epsilon;
  Rows<float> factors_copy;
};

struct AllParts {
  MatrixParts matrices[most_matrices];
  unsigned matrix_count;
  float scale;
  Rows<const float> row_factors;
  RowParts lists;
};

PPTRAIN_DEVICE void sum_matrix(const MatrixParts& matrix, int row, int rank, float factor) {
  constexpr int in_flight = 16;
  float4 sum = matrix.before.data ? reinterpret_cast<const float4&>(matrix.before[row][rank]) : float4{};
  const int place = row * group_ranks + rank;
  for (int first = 0; first < matrix.count; first += in_flight) {
    float4 parts[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i)
      parts[i] = first + i < matrix.count ? reinterpret_cast<const float4&>(matrix.parts[first + i][place]) : float4{};
#pragma unroll
    for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  if (matrix.added.data) {
    reinterpret_cast<float4&>(matrix.added[row][rank]) = sum;
    return;
  }
  const bool is_f16 = matrix.replaced.is_f16;
  reinterpret_cast<uint2&>(matrix.replaced[row][rank]) = {pack(sum.x * factor, sum.y * factor, is_f16),
                                                          pack(sum.z * factor, sum.w * factor, is_f16)};
}

/// Whole warps call it.
PPTRAIN_DEVICE void sum_row(const RowParts& lists, int row, float factor) {
  uint32_t absmax = 0;
  float sum = 0;
#pragma unroll 8
  for (int strip = lane() % lanes_per_row; strip < lists.strips; strip += lanes_per_row) {
    if (lists.absmax_parts.data) absmax = Max()(absmax, __float_as_uint(lists.absmax_parts[row][strip]));
    if (lists.sum_parts.data) sum += lists.sum_parts[row][strip];
  }
  absmax = reduce_lanes<lanes_per_row>(absmax, Max());
  sum = reduce_lanes<lanes_per_row>(sum, Sum());
  if (lane() % lanes_per_row > 0) return;
  if (lists.absmax.data)
    lists.absmax.data[row] = factor * (lists.absmax_parts.data ? __uint_as_float(absmax) : lists.absmax.data[row]);
  if (lists.sums.data)
    lists.sums.data[row] = lists.norm_width > 0 ? rsqrtf(sum / lists.norm_width + lists.epsilon) : sum;
  if (lists.factors_copy.data) lists.factors_copy.data[row] = factor;
}

/// blockIdx.y picks a matrix, or after them the lists.
__global__ void __launch_bounds__(summing_threads) partial_sums_kernel(const __grid_constant__ AllParts all) {
  const auto thread = static_cast<int>(blockIdx.x * summing_threads + threadIdx.x);
  const int row = thread / lanes_per_row;
  const auto row_factor = [&] { return all.row_factors.data ? all.row_factors.data[row] : 1; };
  if (blockIdx.y == all.matrix_count) {
    if (row < all.lists.rows) sum_row(all.lists, row, row_factor());
    return;
  }
  const MatrixParts& matrix = all.matrices[blockIdx.y];
  const int rank = thread % lanes_per_row * 4;
  if (row < matrix.rows && rank < matrix.ranks)
    sum_matrix(matrix, row, rank, matrix.added.data ? 1 : all.scale * row_factor());
}

}  // namespace

void add_partial_sums(const PartialSums& sums, cudaStream_t stream) {
  expect(sums.matrices.size() <= most_matrices, "few sums");
  const int64_t list_rows = std::max(sums.absmax.columns, sums.sums.columns);
  AllParts all{
      {},
      static_cast<unsigned>(sums.matrices.size()),
      sums.scale,
      sums.row_factors,
      {static_cast<int>(list_rows), static_cast<int>(std::max(sums.absmax_parts.columns, sums.sum_parts.columns)),
       sums.absmax_parts, sums.absmax, sums.sum_parts, sums.sums, static_cast<float>(sums.norm.weight.columns),
       sums.norm.epsilon, sums.row_factors_copy}};
  int64_t most_rows = list_rows;
  for (size_t i = 0; i < sums.matrices.size(); ++i) {
    const auto& [parts, result] = sums.matrices[i];
    const Tensor added = result.type == DType::f32 ? result : Tensor{};
    all.matrices[i] = {parts,
                       static_cast<int>(parts.rows),
                       static_cast<int>(result.rows),
                       static_cast<int>(result.columns),
                       added.empty() ? result : Tensor{},
                       added,
                       added};
    most_rows = std::max(most_rows, result.rows);
  }
  if (most_rows == 0) return;
  const dim3 blocks(divide_up(most_rows * lanes_per_row, summing_threads), all.matrix_count + (list_rows > 0 ? 1 : 0));
  launch(partial_sums_kernel, {"adding partial sums", stream, blocks, summing_threads}, all);
}

}  // namespace pptrain::cuda
