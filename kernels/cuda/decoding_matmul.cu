// A matmul of a few rows with NF4 weights, which go from memory straight into registers and are decoded there. The
// weights are the MMA's left operand, and a tile of eight rows is its columns.
//
// A block takes some of the result's columns at a time. Its warps take turns at runs of 128 summed indices, and add
// their sums through shared memory in a fixed order. Of a run, lane 4 g + t takes 32 t to 32 t + 31 of both operands.

#include "decoding.hpp"
#include "nibble_codes.cuh"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

constexpr int run_depth = 128;
constexpr int chunk_depth = 32;
constexpr int tile_height = 8;
constexpr int run_vectors = tile_height * run_depth / vector_size;  // of one tile

/// A table in shared memory decodes faster than registers do, unless it would crowd out the sums.
enum class Decoder : uint8_t { table, registers };

/// A block has `tile_count` tiles of rows by `band_count` bands of 16 columns, and loads `runs_ahead` runs in advance.
template <bool f16, Decoder decoder, int tile_count, int band_count, int warp_count, int runs_ahead, int sm_blocks = 1>
struct FewRowsTiling {
  static constexpr bool is_f16 = f16;
  static constexpr bool has_table = decoder == Decoder::table;
  static constexpr int tiles = tile_count;
  static constexpr int bands = band_count;
  static constexpr int warps = warp_count;
  static constexpr int ahead = runs_ahead;
  static constexpr int blocks = sm_blocks;
  static constexpr int height = tiles * tile_height;
  static constexpr int width = 16 * bands;
  static constexpr int threads = warps * warp_size;
  /// Several tiles are first put into the order of their loads.
  static constexpr bool packs_input = tiles > 1;
  static constexpr bool loads_input_ahead = tiles <= 2;

  struct Memory {
    uint4 table[has_table ? 256 * warp_size / 4 : 1];  ///< each byte's two levels, with a copy in each lane's bank
    float sums[warps][height][width + 4];
  };
};

struct FewRowsJob {
  Rows<const Half> input;
  const uint4* packed_input;  ///< [tiles, runs, 4, lanes]
  Rows<const uint8_t> codes;
  Rows<const Half> narrow_scales;
  Rows<const uint32_t> wide_scales;
  NibbleCodes format;
  int rows;
  int result_rows;
  int columns;
  int chunks;  ///< of 32 summed indices
  int runs;
  float scale;
  Rows<Half> result;
};

/// A lane's 8 of the input's values, or zeros past its edges.
PPTRAIN_DEVICE uint4 input_vector(const FewRowsJob& job, int tile, int run, int quarter) {
  const int row = tile * tile_height + lane() / 4;
  const int chunk = 4 * run + lane() % 4;
  return row < job.rows && chunk < job.chunks ? load_bits(&job.input[row][chunk * chunk_depth + quarter * vector_size])
                                              : uint4{};
}

__global__ void pack_few_rows_kernel(const FewRowsJob job, uint4* packed) {
  packed[(blockIdx.y * gridDim.x + blockIdx.x) * run_vectors + threadIdx.x] =
      input_vector(job, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x), warp());
}

/// What a lane holds of one run.
template <class Tiling>
class LoadedRun {
 public:
  /// Past the matrix's edges the scales are 0.
  PPTRAIN_DEVICE void load(const FewRowsJob& job, int first_column, int run) {
    const int chunk = 4 * run + lane() % 4;
#pragma unroll
    for (int i = 0; i < 2 * Tiling::bands; ++i) {
      const int column = first_column + 8 * i + lane() / 4;
      const bool exists = chunk < job.chunks && column < job.columns;
      if (exists) codes_[i] = ptx::load_streaming(&job.codes[column][int64_t{chunk} * (chunk_depth / 2)]);
      scales_[i] = 0;
      if (exists && job.wide_scales.data) scales_[i] = job.wide_scales[column][chunk / 2];
      if (exists && !job.wide_scales.data) scales_[i] = static_cast<uint16_t>(job.narrow_scales[column][chunk / 2]);
    }
#pragma unroll
    for (int quarter = 0; quarter < (Tiling::loads_input_ahead ? 4 : 0); ++quarter) load_input(job, run, quarter);
  }

  /// `decode(word, pairs)` gives the levels of eight codes.
  template <class Decode>
  PPTRAIN_DEVICE void multiply(const FewRowsJob& job, int run, const Decode& decode,
                               float (&sums)[Tiling::tiles][Tiling::bands][4]) {
#pragma unroll
    for (uint32_t& bits : scales_) {
      const float scale = job.wide_scales.data ? __uint_as_float(bits) : widen(bits, job.narrow_scales.is_f16);
      bits = pack(scale, scale, Tiling::is_f16);
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (!Tiling::loads_input_ahead) load_input(job, run, quarter);
#pragma unroll
      for (int band = 0; band < Tiling::bands; ++band) {
        uint32_t upper[4];
        uint32_t lower[4];
        find_weights(2 * band, quarter, decode, upper);
        find_weights(2 * band + 1, quarter, decode, lower);
#pragma unroll
        for (int tile = 0; tile < Tiling::tiles; ++tile) {
          const uint4& input = input_[tile][quarter];
          mma<Tiling::is_f16>(sums[tile][band], {upper[0], lower[0], upper[1], lower[1]}, input.x, input.y);
          mma<Tiling::is_f16>(sums[tile][band], {upper[2], lower[2], upper[3], lower[3]}, input.z, input.w);
        }
      }
    }
  }

 private:
  PPTRAIN_DEVICE void load_input(const FewRowsJob& job, int run, int quarter) {
#pragma unroll
    for (int tile = 0; tile < Tiling::tiles; ++tile) {
      const int place = (static_cast<int>(blockIdx.y) * Tiling::tiles + tile) * job.runs + Min()(run, job.runs - 1);
      input_[tile][quarter] = Tiling::packs_input ? job.packed_input[place * run_vectors + quarter * warp_size + lane()]
                                                  : input_vector(job, 0, run, quarter);
    }
  }

  template <class Decode>
  PPTRAIN_DEVICE void find_weights(int i, int quarter, const Decode& decode, uint32_t (&pairs)[4]) const {
    const uint32_t words[] = {codes_[i].x, codes_[i].y, codes_[i].z, codes_[i].w};
    decode(words[quarter], pairs);
#pragma unroll
    for (uint32_t& pair : pairs) pair = ptx::multiply_pairs<Tiling::is_f16>(pair, scales_[i]);
  }

  uint4 codes_[2 * Tiling::bands] = {};
  uint32_t scales_[2 * Tiling::bands] = {};
  uint4 input_[Tiling::tiles][4] = {};
};

template <class Tiling>
PPTRAIN_DEVICE void add_warp_sums(const FewRowsJob& job, int first_column,
                                  const float (&sums)[Tiling::tiles][Tiling::bands][4]) {
  auto& shared = shared_memory<typename Tiling::Memory>()->sums;
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < Tiling::tiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4 * Tiling::bands; ++i)
      shared[warp()][tile * tile_height + lane() % 4 * 2 + i % 2][i / 2 * 8 + lane() / 4] = sums[tile][i / 4][i % 4];
  }
  __syncthreads();
  const int first_row = static_cast<int>(blockIdx.y) * Tiling::height;
  const int rows = blockIdx.y + 1 == gridDim.y ? job.result_rows - first_row : Tiling::height;
  for (auto i = static_cast<int>(threadIdx.x); i < rows * Tiling::width; i += Tiling::threads) {
    const int row = i / Tiling::width;
    const int column = i % Tiling::width;
    float sum = 0;
    if (first_row + row < job.rows) {
#pragma unroll
      for (int other = 0; other < Tiling::warps; ++other) sum += shared[other][row][column];
    }
    if (first_column + column < job.columns)
      store_one(job.result[first_row + row] + (first_column + column), sum * job.scale);
  }
}

/// Each byte's pair of levels, once for each lane's bank.
template <int threads>
PPTRAIN_DEVICE void fill_byte_table(uint4* table, const NibbleCodes& format) {
  for (unsigned i = threadIdx.x; i < 256 * warp_size / 4; i += threads) {
    uint32_t pairs[4];
    format.decode(i / (warp_size / 4), pairs);
    table[i] = {pairs[0], pairs[0], pairs[0], pairs[0]};
  }
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks) few_rows_kernel(const FewRowsJob job) {
  if (!Tiling::is_f16 && ptx::is_turing()) return;  // it has no bf16
  constexpr int runs_at_once = Tiling::ahead * Tiling::warps;
  const int step = static_cast<int>(gridDim.x) * Tiling::width;
  int column = static_cast<int>(blockIdx.x) * Tiling::width;
  LoadedRun<Tiling> ring[Tiling::ahead];
#pragma unroll
  for (int turn = 0; turn < Tiling::ahead; ++turn) ring[turn].load(job, column, turn * Tiling::warps + warp());

  const NibbleCodes format = job.format.pinned();
  uint4* table = shared_memory<typename Tiling::Memory>()->table;
  if (Tiling::has_table) fill_byte_table<Tiling::threads>(table, format);
  __syncthreads();
  const uint32_t own_bank = ptx::shared_address(table) + lane() * sizeof(uint32_t);
  constexpr int looked_up = Tiling::has_table ? 4 : 0;
  const auto decode = [&](uint32_t word, uint32_t(&pairs)[4]) {
    if (!Tiling::has_table) format.decode(word, pairs);
#pragma unroll
    for (int byte = 0; byte < looked_up; ++byte)  // one instruction adds 128 times the byte
      pairs[byte] = *static_cast<const uint32_t*>(ptx::shared_pointer(__dp4a(word, 128U << (8 * byte), own_bank)));
  };

  for (; column < job.columns; column += step) {
    float sums[Tiling::tiles][Tiling::bands][4] = {};
    for (int first = 0; first < job.runs; first += runs_at_once) {
      const bool is_last = first + runs_at_once >= job.runs;
      const int next_column = is_last ? column + step : column;
      const int next_first = is_last ? 0 : first + runs_at_once;
#pragma unroll
      for (int turn = 0; turn < Tiling::ahead; ++turn) {
        const int own = turn * Tiling::warps + warp();
        if (first + own < job.runs) ring[turn].multiply(job, first + own, decode, sums);
        ring[turn].load(job, next_column, next_first + own);
      }
    }
    add_warp_sums<Tiling>(job, column, sums);
  }
}

template <class Tiling>
void multiply_few_rows(const CudaBackend& backend, FewRowsJob job) {
  const int64_t row_blocks = divide_up(job.rows, Tiling::height);
  if (Tiling::packs_input) {
    const int64_t tiles = row_blocks * Tiling::tiles;
    auto* packed = static_cast<uint4*>(
        kernel_address(backend.workspace().reshaped(tiles * job.runs, run_vectors * sizeof(uint4), DType::u8)));
    launch(pack_few_rows_kernel, {"packing a few rows", backend.stream(), dim3(job.runs, tiles), run_vectors}, job,
           packed);
    job.packed_input = packed;
  }
  constexpr auto shared_bytes = static_cast<int64_t>(sizeof(typename Tiling::Memory));
  const Gpu& gpu = backend.gpu();
  const int64_t resident =
      std::clamp<int64_t>(gpu.shared_bytes_per_processor / (shared_bytes + kibibyte), 1, Tiling::blocks);
  const dim3 grid(std::min(divide_up(job.columns, Tiling::width), resident * gpu.processors), row_blocks);
  launch(few_rows_kernel<Tiling>, {"multiplying a few rows", backend.stream(), grid, Tiling::threads, shared_bytes},
         job);
}

}  // namespace

void CudaDecoding::matmul(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result) {
  expect(reads_directly(matrix, input.rows), "a few rows, and NF4");
  const bool has_wide_scales = matrix.scales.type == DType::f32;
  const FewRowsJob job{input,
                       nullptr,
                       matrix.values,
                       has_wide_scales ? Tensor{} : matrix.scales,
                       has_wide_scales ? matrix.scales : Tensor{},
                       NibbleCodes(false, input.type),
                       static_cast<int>(input.rows),
                       static_cast<int>(result.rows),
                       static_cast<int>(result.columns),
                       static_cast<int>(input.columns / chunk_depth),
                       static_cast<int>(divide_up(input.columns, run_depth)),
                       matrix.output_scale,
                       result};
  // fp16 is for sm_75, which has 64 KiB of shared memory.
  if (input.type == DType::f16) {
    return input.rows <= 8 ? multiply_few_rows<FewRowsTiling<true, Decoder::table, 1, 1, 8, 2, 2>>(backend_, job)
                           : multiply_few_rows<FewRowsTiling<true, Decoder::registers, 4, 2, 8, 2>>(backend_, job);
  }
  if (input.rows <= 8) return multiply_few_rows<FewRowsTiling<false, Decoder::table, 1, 1, 8, 2, 2>>(backend_, job);
  if (input.rows <= 16) return multiply_few_rows<FewRowsTiling<false, Decoder::table, 2, 2, 16, 1>>(backend_, job);
  if (input.rows <= 32) return multiply_few_rows<FewRowsTiling<false, Decoder::table, 4, 2, 8, 2>>(backend_, job);
  multiply_few_rows<FewRowsTiling<false, Decoder::registers, 8, 2, 8, 1>>(backend_, job);
}

}  // namespace pptrain::cuda
