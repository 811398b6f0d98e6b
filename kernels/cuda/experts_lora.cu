// The thin products of the experts' adapters. Both kernels stream a wide and a thin tile through shared memory. One
// sums over the wide tile's columns and the other over its rows, each within one block and so in a fixed order.

#include "experts_rows.cuh"
#include "tiles.cuh"

namespace pptrain::cuda {
namespace {

struct ThinProduct {
  static constexpr int size = 64;   ///< of the wide tile, both ways
  static constexpr int ranks = 16;  ///< that a block takes
  static constexpr int stages = 4;
  static constexpr int threads = size / warp_rows * warp_size;
  static constexpr int stage_values = size * (size + ranks);
  static constexpr int wide_copies = size * size / vector_size / threads;
  using Sums = Accumulator<ranks, false>;

  ThinProduct(const Routing& lists, const ExpertInput& input, const Tensor& thin_rows)
      : routing(lists),
        wide(input.values),
        thin(thin_rows),
        row_per(input.row_per),
        columns(static_cast<int>(input.values.columns)),
        rank(static_cast<int>(thin_rows.columns)) {
    expect(input.values.type == DType::bf16 && columns % size == 0 && rank % vector_size == 0, "whole tiles, in bf16");
  }
  LaunchShape shape(const char* name, cudaStream_t stream, int64_t across, int64_t down) const {
    return {name, stream, dim3(across, down, divide_up(rank, ranks)), threads, sizeof(Half) * stages * stage_values};
  }

  static PPTRAIN_DEVICE int first_rank() { return static_cast<int>(blockIdx.z) * ranks; }
  static PPTRAIN_DEVICE Tile<size> wide_tile(int step) {
    return {shared_memory<Half>() + static_cast<ptrdiff_t>(step % stages) * stage_values};
  }
  static PPTRAIN_DEVICE Tile<ranks> thin_tile(int step) { return {wide_tile(step).from(size).data}; }
  /// The row of the wide tile that the thread's copy number `i` fills.
  static PPTRAIN_DEVICE int wide_row(int i) {
    return static_cast<int>((i * threads + threadIdx.x) / (size / vector_size));
  }

  PPTRAIN_DEVICE void fetch_wide(int step, int i, int source, int first_column, bool exists) const {
    const auto index = static_cast<int>(threadIdx.x % (size / vector_size));
    ptx::copy_async_or_zero(ptx::shared_address(wide_tile(step).vector(wide_row(i), index)),
                            &wide[source][first_column + index * vector_size], exists);
  }
  /// Rows from `end` on, and ranks past the last, are zeros.
  PPTRAIN_DEVICE void fetch_thin(int step, int first_row, int end) const {
    const auto row = static_cast<int>(threadIdx.x / 2);
    const auto index = static_cast<int>(threadIdx.x % 2);
    const int column = first_rank() + index * vector_size;
    ptx::copy_async_or_zero(ptx::shared_address(thin_tile(step).vector(row, index)), &thin[first_row + row][column],
                            first_row + row < end && column < rank);
  }

  /// `fetch(step)` starts a step's copies. `load_left(a, tile, offset)` loads the warp's operand from 16 summed
  /// indices.
  template <class Fetch, class LoadLeft>
  static PPTRAIN_DEVICE Sums multiply(int steps, const Fetch& fetch, const LoadLeft& load_left) {
    Sums sums;
    for (int step = 1 - stages; step < steps; ++step) {
      if (step >= 0) {
        ptx::wait_for_groups<stages - 2>();
        __syncthreads();
      }
      if (step + stages - 1 < steps) fetch(step + stages - 1);
      ptx::commit_copies();
      if (step < 0) continue;
#pragma unroll
      for (int offset = 0; offset < size; offset += 16) {
        uint32_t a[4];
        load_left(a, wide_tile(step), offset);
        sums.add_rows(a, thin_tile(step), offset);
      }
    }
    return sums;
  }

  /// Calls `use(row of the block, rank, first value, second value)` for the lane's pairs of ranks that exist.
  template <class Use>
  PPTRAIN_DEVICE void for_my_pairs(const Sums& sums, const Use& use) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int column = first_rank() + Sums::column_of(i / 4, 0);
      if (column < rank)
        use(first_row_of_warp() + Sums::row_of(i / 2 % 2), column, sums.values[i / 4][i % 4],
            sums.values[i / 4][i % 4 + 1]);
    }
  }

  RoutingLists routing;
  Rows<const Half> wide;
  Rows<const Half> thin;
  RowPer row_per;
  int columns;
  int rank;
};

/// A block takes half of a row tile.
__global__ void __launch_bounds__(ThinProduct::threads)
    project_rows_kernel(ThinProduct product, float scale, Rows<Half> low) {
  constexpr int size = ThinProduct::size;
  const RowTile tile = product.routing.tiles[blockIdx.x];
  const int first = tile.first + static_cast<int>(blockIdx.y) * size;
  const int end = tile.first + tile.rows;
  if (first >= end) return;
  int sources[ThinProduct::wide_copies];
#pragma unroll
  for (int i = 0; i < ThinProduct::wide_copies; ++i)
    sources[i] = product.routing.source_of(Min()(first + ThinProduct::wide_row(i), end - 1), product.row_per);
  const auto fetch = [&](int step) {
#pragma unroll
    for (int i = 0; i < ThinProduct::wide_copies; ++i) product.fetch_wide(step, i, sources[i], step * size, true);
    product.fetch_thin(step, tile.expert * product.columns + step * size, INT32_MAX);
  };
  const auto load_rows = [](uint32_t(&a)[4], const Tile<size>& wide, int offset) {
    ptx::load_matrices(a, wide.vector(first_row_of_warp() + lane() % 16, offset / vector_size + lane() / 16));
  };
  product.for_my_pairs(ThinProduct::multiply(product.columns / size, fetch, load_rows), [&](int row, int column,
                                                                                            float left, float right) {
    if (first + row < end)
      reinterpret_cast<uint32_t&>(low[first + row][column]) = pack(left * scale, right * scale, false);
  });
}

/// A block takes a strip of columns of all rows of one expert.
__global__ void __launch_bounds__(ThinProduct::threads)
    factor_gradient_kernel(ThinProduct product, Rows<float> gradient) {
  constexpr int size = ThinProduct::size;
  const int first_column = static_cast<int>(blockIdx.x) * size;
  const auto expert = static_cast<int>(blockIdx.y);
  const int first = product.routing.first_rows[expert];
  const int end = product.routing.first_rows[expert + 1];
  if (first == end) return;
  const auto fetch = [&](int step) {
    int sources[ThinProduct::wide_copies];
    const auto row_of = [&](int i) { return first + step * size + ThinProduct::wide_row(i); };
#pragma unroll
    for (int i = 0; i < ThinProduct::wide_copies; ++i)
      sources[i] = product.routing.source_of(Min()(row_of(i), end - 1), product.row_per);
#pragma unroll
    for (int i = 0; i < ThinProduct::wide_copies; ++i)
      product.fetch_wide(step, i, sources[i], first_column, row_of(i) < end);
    product.fetch_thin(step, first + step * size, end);
  };
  const auto load_columns = [](uint32_t(&a)[4], const Tile<size>& wide, int offset) {
    ptx::load_matrices_transposed(a, wide.vector(offset + lane() % 8 + lane() / 16 * 8, 2 * warp() + lane() / 8 % 2));
  };
  product.for_my_pairs(ThinProduct::multiply((end - first + size - 1) / size, fetch, load_columns),
                       [&](int row, int column, float left, float right) {
                         auto& pair =
                             reinterpret_cast<float2&>(gradient[expert * product.columns + first_column + row][column]);
                         pair = {pair.x + left, pair.y + right};
                       });
}

}  // namespace

void CudaExperts::project(const Routing& routing, const ExpertInput& input, const Tensor& factor, float scale,
                          const Tensor& low) {
  const ThinProduct product(routing, input, factor);
  launch(
      project_rows_kernel,
      product.shape("expert adapters", backend_.stream(), routing.tiles.rows, Routing::tile_rows / ThinProduct::size),
      product, scale, low);
}

void CudaExperts::add_factor_gradient(const Routing& routing, const ExpertInput& input, const Tensor& low,
                                      const Tensor& gradient) {
  const ThinProduct product(routing, input, low);
  launch(factor_gradient_kernel,
         product.shape("expert adapter gradients", backend_.stream(), product.columns / ThinProduct::size,
                       routing.experts()),
         product, gradient);
}

}  // namespace pptrain::cuda
