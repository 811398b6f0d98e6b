// The two sides of 8-bit products. cuBLASLt wants the sum to run along the rows of both, so the backward pass gets
// its weights transposed.

#include "cuda_backend.hpp"
#include "hadamard.cuh"
#include "weight_formats.cuh"

namespace pptrain::cuda {
namespace {

__global__ void quantize_input_kernel(Rows<const Half> values, QuantizedRows quantized) {
  quantized.quantize_input(values[blockIdx.x]);
}

/// Where rotated weights go: into codes or, if there are none, into the largest of their row.
struct HadamardWeights {
  Rows<int8_t> codes;
  Rows<uint32_t> absmax;  ///< floats, as their bits
  int depth;
  int size;

  /// The whole warp calls it, and each eight neighbouring lanes have one row.
  PPTRAIN_DEVICE void take(int row, int column, bool exists, const Vector& weights) const {
    const Vector values = hadamard(weights, size);
    if (codes.data) {
      if (exists) store_codes(codes[row] + column, values, __uint_as_float(absmax[0][row]));
      return;
    }
    // A maximum does not depend on the order, so this atomic keeps runs repeatable.
    const uint32_t bits = reduce_lanes<block_size / vector_size>(absmax_bits(values), Max());
    if (exists && column % block_size == 0) atomicMax(&absmax[0][row], bits);
  }
};

template <class Format, class Stored>
__global__ void requantize_rows_kernel(Cells cells, Rows<const uint8_t> codes, Rows<const Stored> scales,
                                       HadamardWeights result) {
  dequantize_my_cells<Format>(cells, codes, scales, [&](const Cells::Cell& cell, const Vector& weights) {
    result.take(static_cast<int>(cell.row), static_cast<int>(cell.column), cell.exists, weights);
  });
}

constexpr int words_per_block = block_size / vector_size;

/// One block of each of 256 rows. A row's place is shifted, so that lanes that are eight rows apart meet no conflict.
template <class Word>
struct WeightTile {
  static constexpr int places = largest_hadamard + largest_hadamard / warp_size;
  static PPTRAIN_DEVICE int place_of(int row) { return row + row / warp_size; }

  nf4::Levels levels;
  Word words[words_per_block][places];
  float scales[places];
};

/// A thread fetches one row of the tile. Then a warp takes eight of its columns, with eight rows in each lane.
template <class Format, class Stored>
__global__ void requantize_columns_kernel(Rows<const uint8_t> codes, Rows<const Stored> scales,
                                          HadamardWeights result) {
  using Word = typename Format::Word;
  auto& tile = *shared_memory<WeightTile<Word>>();
  share_levels();
  const int first_row = static_cast<int>(blockIdx.y) * largest_hadamard;
  const int row = first_row + static_cast<int>(threadIdx.x);
  const int place = tile.place_of(static_cast<int>(threadIdx.x));
  constexpr int per_load = sizeof(uint4) / sizeof(Word);
#pragma unroll
  for (int word = 0; word < words_per_block; word += per_load) {
    const uint4 bits =
        row < result.depth ? load_bits(&codes[row][(blockIdx.x * words_per_block + word) * sizeof(Word)]) : uint4{};
    Word words[per_load];
    memcpy(words, &bits, sizeof bits);
#pragma unroll
    for (int i = 0; i < per_load; ++i) tile.words[word + i][place] = words[i];
  }
  tile.scales[place] = row < result.depth ? load_one(scales[row] + blockIdx.x) : 0;
  __syncthreads();

  const int own = tile.place_of(lane() * vector_size);
  const Vector own_scales = make_vector([&](int i) { return tile.scales[own + i]; });
  Word words[vector_size];
#pragma unroll
  for (int i = 0; i < vector_size; ++i) words[i] = tile.words[warp()][own + i];
  const int term = first_row + lane() * vector_size;
#pragma unroll
  for (int column = 0; column < vector_size; ++column) {
    result.take(static_cast<int>(blockIdx.x) * block_size + warp() * vector_size + column, term, term < result.depth,
                make_vector([&](int i) { return Format::decode(words[i], column); }) * own_scales);
  }
}

void requantize(const FrozenMatrix& matrix, Direction direction, const Tensor& codes, cudaStream_t stream) {
  const auto depth = static_cast<int>(direction == Direction::forward ? matrix.inputs() : matrix.outputs());
  const HadamardWeights result{codes, matrix.absmax_for(direction), depth, hadamard_size(depth)};
  visit_types(matrix, [&](auto format, auto stored) {
    using Format = decltype(format);
    if (direction == Direction::forward) {
      const Cells cells(matrix.outputs(), matrix.inputs());
      return launch(requantize_rows_kernel<Format, decltype(stored)>,
                    dequantize_shape<Format>(cells, "rotating weights", stream), cells, matrix.values, matrix.scales,
                    result);
    }
    const dim3 tiles(matrix.inputs() / block_size, divide_up(depth, largest_hadamard));
    launch(requantize_columns_kernel<Format, decltype(stored)>,
           {"rotating weights backward", stream, tiles, largest_hadamard, sizeof(WeightTile<typename Format::Word>)},
           matrix.values, matrix.scales, result);
  });
}

}  // namespace

void CudaBackend::quantize_input(const QuantizedInput& quantized) {
  if (quantized.codes.empty()) return;
  launch(quantize_input_kernel, row_blocks("encoding", stream(), quantized.values), quantized.values, quantized);
}

void CudaBackend::measure_int8_absmax(const FrozenMatrix& matrix, Direction direction) {
  zero(matrix.absmax_for(direction));
  requantize(matrix, direction, {}, stream());
}

void CudaBackend::requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) {
  requantize(matrix, direction, codes, stream());
}

}  // namespace pptrain::cuda
