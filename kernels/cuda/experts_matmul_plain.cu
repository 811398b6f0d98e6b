// The grouped GEMM for weights that the tensor cores take as they are: int8 codes, or bf16. Counted in bytes, both have
// the same fragments. A warp takes 64 columns, and every other 16 of the tile's rows.

#include "experts_matmul.cuh"

namespace pptrain::cuda {
namespace {

/// A step covers `row_chunks` of 16 bytes of each row of the input.
template <unsigned row_chunks>
struct PlainStage {
  static constexpr int count = 3;
  static constexpr unsigned chunks = row_chunks;
  static constexpr unsigned rows_per_copy = grouped_threads / chunks;

  /// Chunks trade places within a row, so that ldmatrix meets no bank conflict.
  static PPTRAIN_DEVICE unsigned place(unsigned row, unsigned chunk) {
    return row * chunks + (chunk ^ row * chunks / 8 % chunks);
  }

  uint4 input[Routing::tile_rows * chunks];
  uint4 weights[grouped_width * chunks];
};

PPTRAIN_DEVICE unsigned plain_warp_row() { return threadIdx.x / warp_size % 2 * 16; }
PPTRAIN_DEVICE unsigned plain_warp_column() { return threadIdx.x / (2 * warp_size) * 64; }

/// The layout of weights that have a row for each column of the result. Offsets count chunks.
template <unsigned chunks>
struct RowPerColumn {
  using Stage = PlainStage<chunks>;

  /// Of the thread's copy number `i`. Row 8 j + g of a group of 32 holds its column 4 g + j.
  static PPTRAIN_DEVICE unsigned offset(unsigned i, unsigned columns, unsigned depth_chunks) {
    const unsigned row = i * Stage::rows_per_copy + threadIdx.x / chunks;
    const unsigned column = GroupedJob::first_column() + row / 32 * 32 + row % 8 * 4 + row / 8 % 4;
    return Min()(column, columns - 1) * depth_chunks + threadIdx.x % chunks;
  }
  static PPTRAIN_DEVICE unsigned step_offset(unsigned /*columns*/) { return chunks; }
  /// Of the thread's first copy.
  static PPTRAIN_DEVICE unsigned place() { return Stage::place(threadIdx.x / chunks, threadIdx.x % chunks); }

  /// The left operands of the warp's four MMAs, for the input's chunks `chunk` and `chunk` + 1.
  static PPTRAIN_DEVICE void load(uint32_t (&operands)[4][4], const Stage& stage, unsigned chunk) {
    const unsigned own = Stage::place(plain_warp_column() + threadIdx.x % 16, chunk + threadIdx.x % warp_size / 16);
#pragma unroll
    for (unsigned m = 0; m < 4; ++m) ptx::load_matrices(operands[m], &stage.weights[16 * m * chunks + own]);
  }
};

/// The same for weights in bf16 that have a row for each summed index.
struct RowPerIndex {
  using Stage = PlainStage<4>;
  static constexpr unsigned chunks = grouped_width / vector_size;

  static PPTRAIN_DEVICE unsigned offset(unsigned i, unsigned columns, unsigned /*depth_chunks*/) {
    const unsigned row_chunks = columns / vector_size;
    return (i * grouped_threads + threadIdx.x) / chunks * row_chunks +
           Min()(GroupedJob::first_column() / vector_size + threadIdx.x % chunks, row_chunks - 1);
  }
  static PPTRAIN_DEVICE unsigned step_offset(unsigned columns) { return Stage::chunks * columns; }
  static PPTRAIN_DEVICE unsigned place() { return place_of(threadIdx.x / chunks, threadIdx.x % chunks); }

  static PPTRAIN_DEVICE void load(uint32_t (&operands)[4][4], const Stage& stage, unsigned chunk) {
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned group = i / 2;
      const unsigned column = plain_warp_column() + 32 * group + threadIdx.x % warp_size / 4 * 4;
      const auto four_columns = [&](unsigned row) {
        return reinterpret_cast<const uint2*>(&stage.weights[place_of(row, column / vector_size)])[column / 4 % 2];
      };
      const unsigned row = (chunk + i % 2) * vector_size + threadIdx.x % 4 * 2;
      const uint2 upper = four_columns(row);
      const uint2 lower = four_columns(row + 1);
#pragma unroll
      for (unsigned own = 0; own < 4; ++own) {
        operands[2 * group + own / 2][i % 2 * 2 + own % 2] = ptx::permute_bytes(
            own < 2 ? upper.x : upper.y, own < 2 ? lower.x : lower.y, own % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }

  static PPTRAIN_DEVICE unsigned place_of(unsigned row, unsigned chunk) { return row * chunks + (chunk ^ (row & 6U)); }
};

struct PlainWeights {
  const uint4* values;
  unsigned depth_chunks;
  // For int8 codes: a sum is multiplied by all three.
  Rows<const float> row_absmax{};
  Rows<const float> column_absmax{};
  float unit = 0;
};

template <class Layout, class Number, int runs>
PPTRAIN_DEVICE void multiply_chunks(Number (&sums)[runs][4][4], const typename Layout::Stage& stage, unsigned chunk) {
  using Stage = typename Layout::Stage;
  uint32_t weights[4][4];
  uint32_t rows[runs / 2][4];
  Layout::load(weights, stage, chunk);
  const unsigned lane = threadIdx.x % warp_size;
  const unsigned own = Stage::place(plain_warp_row() + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
#pragma unroll
  for (unsigned i = 0; i < runs / 2; ++i) ptx::load_matrices(rows[i], &stage.input[32 * i * Stage::chunks + own]);
#pragma unroll
  for (int i = 0; i < 4 * runs; ++i) {
    const uint32_t b0 = rows[i / 8][i / 4 % 2 * 2];
    const uint32_t b1 = rows[i / 8][i / 4 % 2 * 2 + 1];
    if constexpr (std::is_integral_v<Number>) {
      ptx::mma_int8(sums[i / 4][i % 4], weights[i % 4], b0, b1);
    } else {
      ptx::mma<false>(sums[i / 4][i % 4], weights[i % 4], b0, b1);
    }
  }
}

template <class Layout, class Number, int runs>
PPTRAIN_DEVICE void accumulate_tile(Number (&sums)[runs][4][4], const GroupedJob& job, const PlainWeights& weights,
                                    const RowTile& tile) {
  using Stage = typename Layout::Stage;
  constexpr unsigned chunks = Stage::chunks;
  constexpr unsigned input_copies = 16 * runs / Stage::rows_per_copy;
  const auto steps = static_cast<int>(weights.depth_chunks / chunks);
  const unsigned first_chunk = (tile.expert - job.first_expert) * job.columns * weights.depth_chunks;
  unsigned input_offsets[input_copies];
  unsigned weight_offsets[chunks];
#pragma unroll
  for (unsigned i = 0; i < input_copies; ++i) {
    input_offsets[i] =
        job.source_of(tile, i * Stage::rows_per_copy + threadIdx.x / chunks) * job.input_stride + threadIdx.x % chunks;
  }
#pragma unroll
  for (unsigned i = 0; i < chunks; ++i)
    weight_offsets[i] = first_chunk + Layout::offset(i, job.columns, weights.depth_chunks);
  const auto fetch = [&](int step, Stage& stage) {
    const uint4* step_weights = weights.values + static_cast<size_t>(step) * Layout::step_offset(job.columns);
    const uint4* step_input = job.input + static_cast<size_t>(step) * chunks;
    const unsigned place = RowPerColumn<chunks>::place();
#pragma unroll
    for (unsigned i = 0; i < chunks; ++i)
      ptx::copy_async_if(step < steps, &stage.weights[i * grouped_threads + Layout::place()],
                         step_weights + weight_offsets[i]);
#pragma unroll
    for (unsigned i = 0; i < input_copies; ++i)
      ptx::copy_async_if(step < steps, &stage.input[i * grouped_threads + place], step_input + input_offsets[i]);
    ptx::commit_copies();
  };
  Stage* stages = shared_memory<Stage>();
#pragma unroll
  for (int step = 0; step < Stage::count - 1; ++step) fetch(step, stages[step]);

#pragma unroll 1
  for (int step = 0, current = 0, freed = Stage::count - 1; step < steps; ++step) {
    ptx::wait_for_groups<Stage::count - 2>();
    __syncthreads();
#pragma unroll
    for (unsigned chunk = 0; chunk < chunks; chunk += 2) {
      multiply_chunks<Layout>(sums, stages[current], chunk);
      if (chunk == 0) fetch(step + Stage::count - 1, stages[freed]);
    }
    freed = current;
    current = current + 1 == Stage::count ? 0 : current + 1;
  }
}

template <int runs>
PPTRAIN_DEVICE void scale_into(WarpResult<runs, 32, 2>& result, const int32_t (&sums)[runs][4][4],
                               const PlainWeights& weights) {
  const GroupedJob& job = result.job;
  float row_scales[runs][2];
  float column_scales[2][4];
#pragma unroll
  for (int i = 0; i < 2 * runs; ++i)
    row_scales[i / 2][i % 2] = weights.row_absmax.data[job.source_of(result.tile, result.my_row(i / 2) + i % 2)];
#pragma unroll
  for (int group = 0; group < 2; ++group) {
    const auto four = reinterpret_cast<const float4&>(
        weights.column_absmax.data[(result.tile.expert - job.first_expert) * job.columns + result.my_column(group)]);
    const float absmax[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) column_scales[group][i] = absmax[i] * weights.unit;
  }
#pragma unroll
  for (int run = 0; run < runs; ++run) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int sum = sums[run][i / 4][i % 4];
      result.sums[run][i / 4][i % 4] =
          static_cast<float>(sum) * column_scales[i / 8][i / 2 % 4] * row_scales[run][i % 2];
    }
  }
}

template <class Layout, bool in_int8>
__global__ void __launch_bounds__(grouped_threads, 2) grouped_plain_kernel(GroupedJob job, PlainWeights weights) {
  const RowTile tile = job.my_tile();
  with_height(tile, [&](auto height) {
    constexpr int runs = decltype(height)::value / 16;
    WarpResult<runs, 32, 2> result(job, tile, static_cast<int>(plain_warp_row()),
                                   static_cast<int>(plain_warp_column()));
    if constexpr (in_int8) {
      int32_t sums[runs][4][4] = {};
      accumulate_tile<Layout>(sums, job, weights, tile);
      const auto delta = result.load_delta(0);
      scale_into(result, sums, weights);
      result.add_delta(delta);
    } else {
      accumulate_tile<Layout>(result.sums, job, weights, tile);
      result.add_delta(result.load_delta(0));
    }
    result.store();
  });
}

template <class Layout, bool in_int8>
void launch_plain(const CudaBackend& backend, const GroupedJob& job, const PlainWeights& weights) {
  using Stage = typename Layout::Stage;
  launch(grouped_plain_kernel<Layout, in_int8>,
         job.shape(in_int8 ? "experts in int8" : "experts in bf16", backend.stream(), Stage::count * sizeof(Stage)),
         job, weights);
}

PlainWeights plain_weights(const GroupedJob& job, const Tensor& values) {
  expect(values.dense() && values.bytes() / sizeof(uint4) <= UINT32_MAX, "dense weights that 32 bits can index");
  return {static_cast<const uint4*>(kernel_address(values)),
          static_cast<unsigned>(job.depth * size_of(values.type) / sizeof(uint4))};
}

}  // namespace

void multiply_bf16(const CudaBackend& backend, const GroupedMatmul& matmul, const Tensor& values) {
  const GroupedJob job(matmul, matmul.input.values);
  const bool forward = matmul.direction == Direction::forward;
  (forward ? launch_plain<RowPerColumn<4>, false> : launch_plain<RowPerIndex, false>)(backend, job,
                                                                                      plain_weights(job, values));
}

void multiply_int8(const CudaBackend& backend, const GroupedMatmul& matmul, const Tensor& codes) {
  const GroupedJob job(matmul, matmul.input.codes);
  PlainWeights weights = plain_weights(job, codes);
  weights.row_absmax = matmul.input.absmax;
  weights.column_absmax = matmul.weights.stack.absmax_for(matmul.direction);
  weights.unit = int8_unit(DeviceKind::cuda, job.depth);
  using Deep = PlainStage<8>;
  const bool deep =
      weights.depth_chunks % Deep::chunks == 0 && holds_two_blocks(backend.gpu(), Deep::count * sizeof(Deep));
  (deep ? launch_plain<RowPerColumn<8>, true> : launch_plain<RowPerColumn<4>, true>)(backend, job, weights);
}

}  // namespace pptrain::cuda
