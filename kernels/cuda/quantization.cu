#include "cuda_backend.hpp"
#include "pptrain/core/int8.hpp"
#include "pptrain/core/nf4.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

constexpr int lanes_per_block = block_size / vector_size;
constexpr int expansions_per_thread = 4;

/// A format says how the codes of one vector are packed into a word.
struct Nf4Format {
  using Word = uint32_t;
  static PPTRAIN_DEVICE int shift_of(int i) { return 4 * (i ^ 1); }
  static PPTRAIN_DEVICE Word encode(float scaled, int i) { return nf4::nearest_code(scaled) << shift_of(i); }
  /// Sixteen levels lie in sixteen banks of shared memory, so look-ups never conflict.
  static PPTRAIN_DEVICE float decode(Word word, int i) { return shared_memory<float>()[word >> shift_of(i) & 15U]; }
};

struct Int8Format {
  using Word = uint64_t;
  static PPTRAIN_DEVICE Word encode(float scaled, int i) { return Word{int8::nearest_code(scaled)} << (8 * i); }
  static PPTRAIN_DEVICE float decode(Word word, int i) {
    return int8::level_of(static_cast<uint32_t>(word >> (8 * i)) & 255U);
  }
};

template <class Format, class Stored>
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
  typename Format::Word packed = 0;
#pragma unroll
  for (int i = 0; i < vector_size; ++i) packed |= Format::encode(values[i] * inverse, i);
  reinterpret_cast<typename Format::Word*>(codes[row])[column / vector_size] = packed;
  if (column % block_size == 0) scales[row][column / block_size] = Stored(largest);
}

template <class Format, class Stored>
__global__ void expand_kernel(Cells cells, Rows<const uint8_t> codes, Rows<const Stored> scales, Rows<Bf16> weights) {
  if (threadIdx.x == 0) *shared_memory<nf4::Levels>() = {};
  // All loads come before the first store, so that they are in flight together.
  typename Format::Word packed[expansions_per_thread] = {};
  float scale[expansions_per_thread] = {};
#pragma unroll
  for (int turn = 0; turn < expansions_per_thread; ++turn) {
    const Cells::Cell cell = cells.mine(turn, expansions_per_thread);
    if (!cell.exists) continue;
    packed[turn] = reinterpret_cast<const typename Format::Word*>(codes[cell.row])[cell.column / vector_size];
    scale[turn] = static_cast<float>(scales[cell.row][cell.column / block_size]);
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < expansions_per_thread; ++turn) {
    const Cells::Cell cell = cells.mine(turn, expansions_per_thread);
    const Vector values = make_vector([&](int i) { return Format::decode(packed[turn], i); });
    if (cell.exists) store(weights[cell.row] + cell.column, values * scale[turn]);
  }
}

/// Calls `visit` with a value of the matrix's format and one of its scales' type.
template <class Visitor>
void visit_types(const FrozenMatrix& matrix, const Visitor& visit) {
  const auto with_format = [&](auto stored) {
    matrix.quantization == Quantization::nf4 ? visit(Nf4Format(), stored) : visit(Int8Format(), stored);
  };
  if (matrix.scales.type == DType::bf16) return with_format(Bf16());
  if (matrix.scales.type == DType::f16) return with_format(__half());
  with_format(0.0F);
}

}  // namespace

void CudaBackend::quantize(const Tensor& weights, const FrozenMatrix& matrix) {
  const Cells cells(weights);
  visit_types(matrix, [&](auto format, auto stored) {
    launch(quantize_kernel<decltype(format), decltype(stored)>, cells.shape("quantizing", stream()), cells, weights,
           matrix.values, matrix.scales);
  });
}

void CudaBackend::expand(const FrozenMatrix& matrix, const Tensor& weights) {
  const Cells cells(weights);
  visit_types(matrix, [&](auto format, auto stored) {
    launch(expand_kernel<decltype(format), decltype(stored)>,
           cells.shape("expanding weights", stream(), expansions_per_thread, sizeof(nf4::Levels)), cells, matrix.values,
           matrix.scales, weights);
  });
}

}  // namespace pptrain::cuda
