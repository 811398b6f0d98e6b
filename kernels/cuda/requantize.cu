// Turns stored weights into an int8 matmul's codes. cuBLASLt wants the sum to run along the rows of both operands, so
// the backward pass gets them transposed.
//
// The same kernels find each row's absmax when the weights are loaded. It then comes from the very values that are
// rounded later, so no code can pass 127.

#include "hadamard.cuh"
#include "requantize.hpp"
#include "tiles.cuh"
#include "weight_formats.cuh"

namespace pptrain::cuda {
namespace {

constexpr int lanes_per_block = block_size / vector_size;

enum class Output : uint8_t { absmax, codes };

/// What each byte of codes stands for, in fp16. Every lane has a copy in its own bank of shared memory.
class ByteTable {
 public:
  struct Memory {
    uint4 entries[256 * warp_size / 4];
    alignas(128) nf4::Levels levels;
  };

  /// The whole block calls it, and a barrier must follow.
  template <class Format>
  static PPTRAIN_DEVICE void fill() {
    Memory& memory = *shared_memory<Memory>();
    if (threadIdx.x == 0) memory.levels = {};
    __syncthreads();
    for (unsigned i = threadIdx.x; i < sizeof memory.entries / sizeof(uint4); i += blockDim.x) {
      const uint32_t entry = Format::f16_levels(i / (warp_size / 4), memory.levels);
      memory.entries[i] = {entry, entry, entry, entry};
    }
  }

  PPTRAIN_DEVICE uint32_t operator()(uint32_t word, int byte) const {
    // One instruction picks the byte, multiplies it by an entry's size and adds the base.
    return *static_cast<const uint32_t*>(ptx::shared_pointer(__dp4a(word, 128U << (8 * byte), own_)));
  }

 private:
  uint32_t own_ = ptx::shared_address(shared_memory<uint32_t>() + lane());
};

/// The power of two that brings the largest of some scales into [1024, 2048), and so all of them into fp16's range.
PPTRAIN_DEVICE float range_shift(uint32_t largest_bits) {
  return __uint_as_float(0x84000000U - (Max()(largest_bits, __float_as_uint(1e-30F)) & 0x7f800000U));
}

PPTRAIN_DEVICE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffffU; }

/// A maximum does not depend on the order, so this atomic keeps runs repeatable.
PPTRAIN_DEVICE void raise_absmax(float& absmax, uint32_t shifted_bits, float shift) {
  atomicMax(reinterpret_cast<uint32_t*>(&absmax), magnitude_bits(__uint_as_float(shifted_bits) / shift));
}

/// The whole warp calls it, with one column's values.
PPTRAIN_DEVICE void raise_column_absmax(float& absmax, const Vector& shifted, bool exists, float shift) {
  const uint32_t bits = ptx::warp_max(exists ? absmax_bits(shifted) : 0);
  if (lane() == 0) raise_absmax(absmax, bits, shift);
}

template <class Stored>
struct Requantization {
  Rows<const uint8_t> stored_codes;
  Rows<const Stored> scales;
  Rows<float> absmax;
  Rows<int8_t> codes;
  int matrices;
  int outputs;  ///< of each
  int inputs;
  int hadamard_size;

  PPTRAIN_DEVICE float widened(Stored scale) const { return load_one(Place<const Stored>{&scale, scales.is_f16}); }
};

constexpr int row_threads = 256;
/// Wider words and a second scale take more registers.
template <class Format>
constexpr int row_blocks_per_processor = sizeof(typename Format::Word) > 4  ? 2
                                         : Format::scale_width < block_size ? 3
                                                                            : 4;

/// The bits of the largest scale among the neighbouring lanes' blocks that one transform mixes.
PPTRAIN_DEVICE uint32_t largest_in_transform(float scale, int size) {
  uint32_t largest = magnitude_bits(scale);
#pragma unroll
  for (int distance = 1; distance < largest_hadamard / block_size; distance *= 2) {
    const uint32_t other = __shfl_xor_sync(all_lanes, largest, distance);
    if (distance * block_size < size) largest = Max()(largest, other);
  }
  return largest;
}

/// The scale of this lane's weights, twice, from the lane that has prepared those of their block.
template <int scales_per_block>
PPTRAIN_DEVICE uint32_t scale_from(int owner, uint32_t scale_pair) {
  const uint32_t pair = __shfl_sync(all_lanes, scale_pair, owner);
  if constexpr (scales_per_block == 1) return pair;
  return ptx::permute_bytes(pair, 0, lane() % lanes_per_block < lanes_per_block / 2 ? 0x1010 : 0x3232);
}

/// The matrix is one flat run of blocks. A warp takes 32 at a time, and each lane prepares the scale of one.
template <class Format, class Stored, Output output>
__global__ void __launch_bounds__(row_threads, row_blocks_per_processor<Format>)
    requantize_rows_kernel(Requantization<Stored> job) {
  using Word = typename Format::Word;
  constexpr int scales_per_block = block_size / Format::scale_width;
  struct Run {
    Word words[lanes_per_block];
    Stored scales[scales_per_block];
    float absmax;
  };
  const unsigned per_row = job.inputs / block_size;
  const unsigned blocks = job.matrices * job.outputs * per_row;
  // Blocks past the end repeat the last one, and are not stored.
  const auto fetch = [&](unsigned first) {
    Run run;
    const auto* words = reinterpret_cast<const Word*>(job.stored_codes.data);
#pragma unroll
    for (int i = 0; i < lanes_per_block; ++i)
      run.words[i] = words[Min()(first * lanes_per_block + i * warp_size + lane(), blocks * lanes_per_block - 1)];
    const unsigned block = Min()(first + lane(), blocks - 1);
#pragma unroll
    for (int i = 0; i < scales_per_block; ++i) run.scales[i] = job.scales.data[block * scales_per_block + i];
    run.absmax = output == Output::codes ? job.absmax.data[block / per_row] : 0;
    return run;
  };
  const unsigned stride = gridDim.x * row_threads;
  unsigned first = blockIdx.x * row_threads + warp() * warp_size;
  Run next = fetch(first);
  const ByteTable table;
  const Hadamard hadamard(job.hadamard_size, true);
  ByteTable::fill<Format>();
  __syncthreads();

  for (; first < blocks; first += stride) {
    const Run run = next;
    next = fetch(first + stride);
    const float left = job.widened(run.scales[0]);
    const float right = job.widened(run.scales[scales_per_block - 1]);
    const float shift =
        range_shift(largest_in_transform(scales_per_block == 1 ? left : Max()(left, right), job.hadamard_size));
    const uint32_t scale_pair = pack(left * shift, right * shift, true);
    const float factor = output == Output::codes ? __fdividef(code_factor(run.absmax), shift) : shift;
    const int remaining = static_cast<int>(blocks - first) - lane() / lanes_per_block;
    uint2* codes = reinterpret_cast<uint2*>(job.codes.data);
    const size_t own = size_t{first} * lanes_per_block + lane();
#pragma unroll
    for (int i = 0; i < lanes_per_block; ++i) {
      constexpr int at_once = warp_size / lanes_per_block;
      const int owner = i * at_once + lane() / lanes_per_block;
      const uint32_t own_scale = scale_from<scales_per_block>(owner, scale_pair);
      const float own_factor = __shfl_sync(all_lanes, factor, owner);
      Pairs weights;
#pragma unroll
      for (int pair = 0; pair < vector_size / 2; ++pair)
        weights[pair] = ptx::multiply_pairs<true>(Format::pair_in_row(table, run.words[i], pair), own_scale);
      const Vector values = hadamard(weights);
      if constexpr (output == Output::codes) {
        ptx::store_if(i * at_once < remaining, &codes[own + size_t{warp_size} * i], int8_codes(values, own_factor));
      } else {
        const uint32_t bits = reduce_lanes<lanes_per_block>(absmax_bits(values), Max());
        if (i * at_once < remaining && lane() % lanes_per_block == 0)
          raise_absmax(job.absmax.data[(first + owner) / per_row], bits, own_factor);
      }
    }
  }
}

/// 256 rows of `warps` chunks of 16 bytes. A warp takes one chunk of all rows, with eight rows in each lane.
template <class Format, int warps>
struct ColumnTile {
  static constexpr int threads = warps * warp_size;
  static constexpr int words = sizeof(uint4) / sizeof(typename Format::Word);
  static constexpr int chunk_columns = words * vector_size;
  static constexpr int columns = warps * chunk_columns;
  static constexpr int scale_width = Format::scale_width;
  static constexpr int blocks = columns / scale_width;

  /// Lanes read rows that lie eight apart, which this spreads over the banks.
  PPTRAIN_DEVICE uint4& chunk(unsigned row, unsigned index) { return chunks[(row * warps + index) ^ (row / 8 % 8)]; }

  ByteTable::Memory table;
  uint4 chunks[largest_hadamard * warps];
  float scales[blocks][largest_hadamard + 4];
};

/// Brings a tile into shared memory while the one before it is transformed. Past an edge, the last row or column
/// repeats.
template <class Shape, class Stored>
struct TileFetch {
  static constexpr int warps = Shape::threads / warp_size;
  static constexpr int scales_per_thread = largest_hadamard * Shape::blocks / Shape::threads;

  PPTRAIN_DEVICE void start(const Requantization<Stored>& job, unsigned matrix, unsigned tile_row,
                            unsigned tile_column) {
    first_row = static_cast<int>(tile_row) * largest_hadamard;
    first_column = static_cast<int>(tile_column) * Shape::columns;
    columns_before = static_cast<int>(matrix) * job.inputs;
    const int top = static_cast<int>(matrix) * job.outputs;
    const auto row_at = [&](unsigned row) {
      return Min()(top + first_row + static_cast<int>(row), top + job.outputs - 1);
    };
    const auto unit_at = [&](unsigned unit, int width) {
      return Min()(first_column / width + static_cast<int>(unit), job.inputs / width - 1);
    };
#pragma unroll
    for (int turn = 0; turn < largest_hadamard / warp_size; ++turn) {
      const unsigned row = turn * warp_size + threadIdx.x / warps;
      const auto* chunks = reinterpret_cast<const uint4*>(job.stored_codes[row_at(row)].address);
      const uint4* from = chunks + unit_at(threadIdx.x % warps, Shape::chunk_columns);
      uint4& to = shared_memory<Shape>()->chunk(row, threadIdx.x % warps);
      ptx::is_turing() ? store_bits(&to, *from) : ptx::copy_async(&to, from);
    }
    if (job.codes.data) absmax = job.absmax.data[columns_before + unit_at(warp() * Shape::chunk_columns + lane(), 1)];
#pragma unroll
    for (int turn = 0; turn < scales_per_thread; ++turn) {
      const unsigned i = turn * Shape::threads + threadIdx.x;
      scales[turn] = job.scales[row_at(i / Shape::blocks)][unit_at(i % Shape::blocks, Shape::scale_width)];
    }
  }

  PPTRAIN_DEVICE void finish(const Requantization<Stored>& job) const {
#pragma unroll
    for (int turn = 0; turn < scales_per_thread; ++turn) {
      const unsigned i = turn * Shape::threads + threadIdx.x;
      shared_memory<Shape>()->scales[i % Shape::blocks][i / Shape::blocks] = job.widened(scales[turn]);
    }
    await_tiles();
  }

  int first_row = 0;
  int first_column = 0;
  int columns_before = 0;  ///< of the earlier matrices
  float absmax = 0;        ///< of the warp's columns, one in each lane
  Stored scales[scales_per_thread] = {};
};

template <class Format, class Stored, Output output, int warps>
__global__ void __launch_bounds__(warps* warp_size) requantize_columns_kernel(Requantization<Stored> job) {
  using Shape = ColumnTile<Format, warps>;
  Shape& tile = *shared_memory<Shape>();
  const unsigned across = (job.inputs + Shape::columns - 1) / Shape::columns;
  const unsigned down = (job.outputs + largest_hadamard - 1) / largest_hadamard;
  const unsigned tiles = job.matrices * down * across;
  const int own_column = warp() * Shape::chunk_columns;
  TileFetch<Shape, Stored> next;
  const auto fetch = [&](unsigned index) {
    if (index < tiles) next.start(job, index / across / down, index / across % down, index % across);
  };
  fetch(blockIdx.x);
  const ByteTable table;
  const Hadamard hadamard(job.hadamard_size, true);
  ByteTable::fill<Format>();

  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int first_row = next.first_row + lane() * vector_size;
    const int first_column = next.first_column + own_column;
    const unsigned first_result = next.columns_before + first_column;
    const float absmax = next.absmax;
    next.finish(job);
    const Vector scales =
        load(Place<const float>{&tile.scales[own_column / Shape::scale_width][lane() * vector_size], false});
    typename Format::Word rows[vector_size][Shape::words];
#pragma unroll
    for (int i = 0; i < vector_size; ++i) {
      const uint4 chunk = tile.chunk(lane() * vector_size + i, warp());
      memcpy(rows[i], &chunk, sizeof chunk);
    }
    __syncthreads();
    fetch(index + gridDim.x);
    if (first_column >= job.inputs) continue;

    const float shift = range_shift(ptx::warp_max(absmax_bits(scales)));
    const float factor = __fdividef(code_factor(absmax), shift);
    Pairs scale_pairs;
#pragma unroll
    for (int i = 0; i < vector_size; i += 2) scale_pairs[i / 2] = pack(scales[i] * shift, scales[i + 1] * shift, true);
    const bool exists = first_row < job.outputs;
    const size_t own = size_t{first_result} * job.outputs + first_row;
#pragma unroll
    for (int column = 0; column < Shape::chunk_columns; ++column) {
      const int word = column / vector_size;
      Pairs weights;
#pragma unroll
      for (int i = 0; i < vector_size; i += 2) {
        weights[i / 2] = ptx::multiply_pairs<true>(
            Format::pair_in_column(table, rows[i][word], rows[i + 1][word], column % vector_size), scale_pairs[i / 2]);
      }
      const Vector values = hadamard(weights);
      if constexpr (output == Output::codes) {
        ptx::store_if(exists, job.codes.data + own + size_t{static_cast<unsigned>(job.outputs)} * column,
                      int8_codes(values, __shfl_sync(all_lanes, factor, column)));
      } else {
        raise_column_absmax(job.absmax.data[first_result + column], values, exists, shift);
      }
    }
  }
}

/// As many blocks as the card holds at once, so that each fills its table only once.
LaunchShape resident_grid(const char* name, const Gpu& gpu, cudaStream_t stream, int64_t needed, unsigned block_threads,
                          int64_t block_bytes, int64_t most_per_processor) {
  const int64_t fitting = gpu.shared_bytes_per_processor / (block_bytes + kibibyte);  // the driver adds that
  const int64_t resident = gpu.processors * std::clamp<int64_t>(fitting, 1, most_per_processor);
  return {name, stream, static_cast<unsigned>(std::min(needed, resident)), block_threads,
          static_cast<size_t>(block_bytes)};
}

template <class Format, Output output, int warps, class Stored>
void launch_columns(const Gpu& gpu, cudaStream_t stream, const Requantization<Stored>& job) {
  using Shape = ColumnTile<Format, warps>;
  const int64_t tiles = job.matrices * divide_up(job.outputs, largest_hadamard) * divide_up(job.inputs, Shape::columns);
  launch(requantize_columns_kernel<Format, Stored, output, warps>,
         resident_grid("requantizing weights backward", gpu, stream, tiles, Shape::threads, sizeof(Shape), 2), job);
}

template <Output output>
void requantize(const Gpu& gpu, cudaStream_t stream, const FrozenMatrix& matrix, int64_t matrices, Direction direction,
                const Tensor& codes) {
  const bool forward = direction == Direction::forward;
  expect(codes.dense() && (!forward || (matrix.values.dense() && matrix.scales.dense())), "dense rows of weights");
  const int64_t outputs = matrix.outputs() / matrices;
  const int64_t blocks = matrix.outputs() * matrix.inputs() / block_size;
  expect(blocks * lanes_per_block <= INT32_MAX, "a matrix that 32 bits can index");
  const auto launch_for = [&]<class Format, class Stored>(Format /*format*/, Stored /*stored*/) {
    const Requantization<Stored> job{matrix.values,
                                     matrix.scales,
                                     matrix.absmax_for(direction),
                                     codes,
                                     static_cast<int>(matrices),
                                     static_cast<int>(outputs),
                                     static_cast<int>(matrix.inputs()),
                                     hadamard_size(forward ? matrix.inputs() : outputs)};
    if (forward) {
      return launch(requantize_rows_kernel<Format, Stored, output>,
                    resident_grid("requantizing weights", gpu, stream, divide_up(blocks, row_threads), row_threads,
                                  sizeof(ByteTable::Memory), row_blocks_per_processor<Format>),
                    job);
    }
    // The wide tile is past sm_75's shared memory, and loading a model does not need its speed.
    if constexpr (output == Output::codes) {
      if (gpu.architecture >= 80) return launch_columns<Format, output, 8>(gpu, stream, job);
    }
    launch_columns<Format, output, 4>(gpu, stream, job);
  };
  matrix.quantization == Quantization::mxfp4 ? launch_for(Mxfp4Format(), Exponent()) : visit_types(matrix, launch_for);
}

}  // namespace

void measure_stack_absmax(CudaBackend& backend, const FrozenMatrix& stack, int64_t matrices, Direction direction) {
  backend.zero(stack.absmax_for(direction));
  requantize<Output::absmax>(backend.gpu(), backend.stream(), stack, matrices, direction, {});
}

void requantize_stack(CudaBackend& backend, const FrozenMatrix& stack, int64_t matrices, Direction direction,
                      const Tensor& codes) {
  requantize<Output::codes>(backend.gpu(), backend.stream(), stack, matrices, direction, codes);
}

void CudaBackend::measure_int8_absmax(const FrozenMatrix& matrix, Direction direction) {
  measure_stack_absmax(*this, matrix, 1, direction);
}

void CudaBackend::requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) {
  requantize_stack(*this, matrix, 1, direction, codes);
}

}  // namespace pptrain::cuda
