#include "cuda_backend.hpp"
#include "reductions.cuh"
#include "weight_formats.cuh"

namespace pptrain::cuda {
namespace {

template <class Format, class Stored>
__global__ void quantize_kernel(Cells cells, Rows<const Stored> weights, Rows<uint8_t> codes, Rows<Stored> scales) {
  const auto [row, column, exists] = cells.mine();
  const Vector values = exists ? load(weights[row] + column) : Vector{};
  const float absmax = __uint_as_float(reduce_lanes<block_size / vector_size>(absmax_bits(values), Max()));
  if (!exists) return;

  const float inverse = nf4::inverse_scale(absmax);
  typename Format::Word packed = 0;
#pragma unroll
  for (int i = 0; i < vector_size; ++i) packed |= Format::encode(values[i] * inverse, i);
  reinterpret_cast<typename Format::Word*>(codes[row].address)[column / vector_size] = packed;
  if (column % block_size == 0) store_one(scales[row] + column / block_size, absmax);
}

template <class Format, class Stored>
__global__ void dequantize_kernel(Cells cells, Rows<const uint8_t> codes, Rows<const Stored> scales,
                                  Rows<Half> weights) {
  dequantize_my_cells<Format>(cells, codes, scales, [&](const Cells::Cell& cell, const Vector& values) {
    if (cell.exists) store(weights[cell.row] + cell.column, values);
  });
}

}  // namespace

void CudaBackend::quantize(const Tensor& weights, const FrozenMatrix& matrix) {
  const Cells cells(weights);
  visit_types(matrix, [&](auto format, auto stored) {
    launch(quantize_kernel<decltype(format), decltype(stored)>, cells.shape("quantizing", stream()), cells, weights,
           matrix.values, matrix.scales);
  });
}

void CudaBackend::dequantize(const FrozenMatrix& matrix, const Tensor& weights) {
  const Cells cells(weights);
  visit_types(matrix, [&](auto format, auto stored) {
    launch(dequantize_kernel<decltype(format), decltype(stored)>,
           dequantize_shape<decltype(format)>(cells, "dequantizing", stream()), cells, matrix.values, matrix.scales,
           weights);
  });
}

}  // namespace pptrain::cuda
