#include "cuda_backend.hpp"
#include "pptrain/core/nf4.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

constexpr int lanes_per_block = nf4::block_size / vector_size;
constexpr int expansions_per_thread = 4;

/// Where value i of a vector stands in the four bytes that hold its codes.
PPTRAIN_DEVICE int shift_of(int i) { return 4 * (i ^ 1); }

template <class Stored>
__global__ void quantize_kernel(Cells cells, Rows<const Stored> weights, Rows<uint8_t> codes, Rows<Stored> scales) {
  const auto [row, column, exists] = cells.mine();
  const Vector values = exists ? load(weights[row] + column) : Vector{};
  // Magnitudes order like their bits, with NaN on top: it must reach the loss, not vanish into a code.
  uint32_t magnitude = 0;
#pragma unroll
  for (const float value : values.values) magnitude = Largest()(magnitude, __float_as_uint(value) & 0x7fffffffU);
  const float largest = __uint_as_float(reduce_lanes<lanes_per_block>(magnitude, Largest()));
  if (!exists) return;

  const float inverse = nf4::inverse_scale(largest);
  uint32_t packed = 0;
#pragma unroll
  for (int i = 0; i < vector_size; ++i) packed |= nf4::nearest_code(values[i] * inverse) << shift_of(i);
  *reinterpret_cast<uint32_t*>(codes[row] + column / 2) = packed;
  if (column % nf4::block_size == 0) scales[row][column / nf4::block_size] = Stored(largest);
}

template <class Stored>
__global__ void expand_kernel(Cells cells, Rows<const uint8_t> codes, Rows<const Stored> scales, Rows<Bf16> weights) {
  // Sixteen values lie in sixteen banks, so look-ups never conflict.
  auto* levels = shared_memory<float>();
  if (threadIdx.x == 0) *shared_memory<nf4::Levels>() = {};
  // All loads come before the first store, so that they are in flight together.
  uint32_t packed[expansions_per_thread] = {};
  float scale[expansions_per_thread] = {};
#pragma unroll
  for (int turn = 0; turn < expansions_per_thread; ++turn) {
    const Cells::Cell cell = cells.mine(turn, expansions_per_thread);
    if (!cell.exists) continue;
    packed[turn] = *reinterpret_cast<const uint32_t*>(codes[cell.row] + cell.column / 2);
    scale[turn] = static_cast<float>(scales[cell.row][cell.column / nf4::block_size]);
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < expansions_per_thread; ++turn) {
    const Cells::Cell cell = cells.mine(turn, expansions_per_thread);
    const Vector values = make_vector([&](int i) { return levels[packed[turn] >> shift_of(i) & 15U]; });
    if (cell.exists) store(weights[cell.row] + cell.column, values * scale[turn]);
  }
}

template <class Visitor>
void visit_stored_type(DType type, const Visitor& visit) {
  if (type == DType::bf16) return visit(Bf16());
  if (type == DType::f16) return visit(__half());
  visit(0.0F);
}

}  // namespace

void CudaBackend::quantize(const Tensor& weights, const FrozenMatrix& matrix) {
  const Cells cells(weights);
  visit_stored_type(weights.type, [&](auto stored) {
    launch(quantize_kernel<decltype(stored)>, cells.shape("quantizing", stream()), cells, weights, matrix.values,
           matrix.scales);
  });
}

void CudaBackend::expand(const FrozenMatrix& matrix, const Tensor& weights) {
  const Cells cells(weights);
  visit_stored_type(matrix.scales.type, [&](auto stored) {
    launch(expand_kernel<decltype(stored)>,
           cells.shape("expanding weights", stream(), expansions_per_thread, sizeof(nf4::Levels)), cells, matrix.values,
           matrix.scales, weights);
  });
}

}  // namespace pptrain::cuda
