// The gradients of both factors of up to three LoRA deltas, from one reading of the result's gradient. As library
// GEMMs they take two readings and two launches for each delta.
//
// One sums over columns and the other over tokens. A block takes a band of tokens in a strip of columns and leaves its
// part of each in the workspace; a second kernel adds the parts in a fixed order.

#include "cuda_backend.hpp"
#include "tiles.cuh"

namespace pptrain::cuda {
namespace {

constexpr int ranks = 16;
constexpr int tile_size = 128;
constexpr int threads = tile_size / warp_rows * warp_size;
constexpr int strip_tiles = 4;
constexpr int strip_width = strip_tiles * tile_size;
constexpr int64_t wanted_blocks = 256;                     // two for each processor of a large card
constexpr int64_t smallest_band = 2 * int64_t{tile_size};  // in thinner ones, the parts outweigh the saving
constexpr size_t shared_bytes = sizeof(Half) * tile_size * (tile_size + 2 * ranks);

/// Where a delta lies in the result, and among the strips of all deltas.
struct Extent {
  int first_column = 0;
  int columns = 0;
  int rank = 0;
  int first_strip = INT32_MAX;
};

struct DeltaFactors {
  Extent extent;
  Rows<const Half> low;
  Rows<const Half> factor;
};

struct DeltaResults {
  Extent extent;
  Rows<Half> low;
  Rows<const float> factor_before;
  Rows<float> factor;
};

template <class Delta>
struct Deltas {
  /// The last that `has_begun`. An index that varies would move them all into local memory.
  template <class HasBegun>
  PPTRAIN_DEVICE Delta find(const HasBegun& has_begun) const {
    Delta found = all[0];
#pragma unroll
    for (unsigned i = 1; i < most_deltas; ++i) {
      if (has_begun(i, all[i].extent)) found = all[i];
    }
    return found;
  }

  Delta all[most_deltas];
};

/// How the blocks share the work. Their parts are rows of 16 ranks: first each strip's tokens, then each band's
/// columns.
struct Division {
  int tokens;
  int strips;
  int band_rows;
  int bands;

  PPTRAIN_SHARED int low_part(int strip) const { return strip * tokens; }
  PPTRAIN_SHARED int factor_part(int band, int strip) const {
    return low_part(strips) + (band * strips + strip) * strip_width;
  }
};

template <bool is_f16>
PPTRAIN_DEVICE void store_part(const Accumulator<ranks, is_f16>& accumulators, const Rows<float>& parts,
                               int first_row) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float* pair = &accumulators.values[i / 4][i % 4];
    float& place =
        parts[first_row + first_row_of_warp() + accumulators.row_of(i / 2 % 2)][accumulators.column_of(i / 4, 0)];
    reinterpret_cast<float2&>(place) = {pair[0], pair[1]};
  }
}

template <bool is_f16>
__global__ void __launch_bounds__(threads, 2)
    parts_kernel(Rows<const Half> result_gradient, Deltas<DeltaFactors> deltas, Division division, Rows<float> parts) {
  const auto strip = static_cast<int>(blockIdx.x);
  const auto band = static_cast<int>(blockIdx.y);
  const DeltaFactors delta =
      deltas.find([&](unsigned /*i*/, const Extent& extent) { return strip >= extent.first_strip; });
  const Extent& extent = delta.extent;
  const Tile<tile_size> incoming{shared_memory<Half>()};
  const Tile<ranks> low{incoming.from(tile_size).data};
  const Tile<ranks> factor = low.from(tile_size);

  Accumulator<ranks, is_f16> factor_sums[strip_tiles];
  for (int token = band * division.band_rows; token < (band + 1) * division.band_rows && token < division.tokens;
       token += tile_size) {
    Accumulator<ranks, is_f16> low_sums;
    low.start_loading(delta.low, token, tile_size, 0, extent.rank);
#pragma unroll
    for (int tile = 0; tile < strip_tiles; ++tile) {
      const int first = (strip - extent.first_strip) * strip_width + tile * tile_size;
      const int count = extent.columns - first;
      if (count <= 0) break;
      incoming.start_loading_where(result_gradient, token, tile_size, extent.first_column + first,
                                   [&](int /*row*/, int column) { return column < count; });
      factor.start_loading_where(delta.factor, first, tile_size, 0,
                                 [&](int row, int rank) { return row < count && rank < extent.rank; });
      await_tiles();
#pragma unroll
      for (int step = 0; step < tile_size; step += 16) {
        uint32_t a[4];
        ptx::load_matrices(a, incoming.vector(first_row_of_warp() + lane() % 16, step / 8 + lane() / 16));
        low_sums.add_rows(a, factor, step);
        ptx::load_matrices_transposed(
            a, incoming.vector(step + lane() % 8 + lane() / 16 * 8, 2 * warp() + lane() / 8 % 2));
        factor_sums[tile].add_rows(a, low, step);
      }
      __syncthreads();  // before the next loads replace these tiles
    }
    store_part(low_sums, parts, division.low_part(strip) + token);
  }
#pragma unroll
  for (int tile = 0; tile < strip_tiles; ++tile)
    store_part(factor_sums[tile], parts, division.factor_part(band, strip) + tile * tile_size);
}

/// Each delta has a thread for every vector of its tokens, and then of its columns.
__global__ void sums_kernel(Cells cells, Rows<const float> parts, Division division, Deltas<DeltaResults> deltas,
                            float scale) {
  const DeltaResults delta = deltas.find([&](unsigned i, const Extent& /*extent*/) { return blockIdx.y >= i; });
  const Extent& extent = delta.extent;
  const Cells::Cell cell = cells.mine();
  const auto token = static_cast<int>(cell.row);
  const int column = token - division.tokens;
  if (!cell.exists || column >= extent.columns || static_cast<int>(cell.column) >= extent.rank) return;
  const auto sum_of_parts = [&](int first, int distance, int count) {
    Vector sum{};
#pragma unroll 4
    for (int part = 0; part < count; ++part) sum = sum + load(parts[first + part * distance] + cell.column);
    return sum * scale;
  };
  if (column < 0) {
    const int strips = (extent.columns + strip_width - 1) / strip_width;
    store(delta.low[token] + cell.column,
          sum_of_parts(division.low_part(extent.first_strip) + token, division.tokens, strips));
  } else {
    store(delta.factor[column] + cell.column, load(delta.factor_before[column] + cell.column) +
                                                  sum_of_parts(division.factor_part(0, extent.first_strip) + column,
                                                               division.strips * strip_width, division.bands));
  }
}

int64_t strips_of(const LoraGradients& delta) { return divide_up(delta.factor.rows, strip_width); }

Division divide(int64_t tokens, int64_t strips) {
  const int64_t band_rows =
      std::max(smallest_band, round_up(divide_up(tokens, divide_up(wanted_blocks, strips)), tile_size));
  return {static_cast<int>(tokens), static_cast<int>(strips), static_cast<int>(band_rows),
          static_cast<int>(divide_up(tokens, band_rows))};
}

void launch_both(const Tensor& result_gradient, std::span<const LoraGradients> deltas, float scale, int64_t first_token,
                 const Division& division, const Tensor& workspace, cudaStream_t stream) {
  const auto tokens_of = [&](const Tensor& tensor) { return tensor.row_range(first_token, division.tokens); };
  Deltas<DeltaFactors> factors;
  Deltas<DeltaResults> results;
  int64_t first_strip = 0;
  int64_t widest = 0;
  for (size_t i = 0; i < deltas.size(); ++i) {
    const auto& [delta, low, factor] = deltas[i];
    const Extent extent{static_cast<int>(delta.first_column), static_cast<int>(factor.rows),
                        static_cast<int>(factor.columns), static_cast<int>(first_strip)};
    factors.all[i] = {extent, tokens_of(delta.low), delta.factor};
    results.all[i] = {extent, tokens_of(low), factor, factor};
    first_strip += strips_of(deltas[i]);
    widest = std::max(widest, factor.rows);
  }
  const Tensor parts = workspace.top(division.factor_part(division.bands, 0));
  launch(result_gradient.type == DType::f16 ? parts_kernel<true> : parts_kernel<false>,
         {"adapter gradients", stream, dim3(division.strips, division.bands), threads, shared_bytes},
         tokens_of(result_gradient), factors, division, parts);
  const Cells cells(division.tokens + widest, ranks);
  LaunchShape shape = cells.shape("adding up adapter gradients", stream);
  shape.blocks.y = deltas.size();
  launch(sums_kernel, shape, cells, parts, division, results, scale);
}

}  // namespace

void CudaBackend::lora_backward(const Tensor& result_gradient, std::span<const LoraGradients> deltas, float scale) {
  expect(!deltas.empty() && deltas.size() <= most_deltas && result_gradient.rows % tile_size == 0,
         "few deltas, whole tiles");
  int64_t strips = 0;
  for (const LoraGradients& delta : deltas) strips += strips_of(delta);
  const Tensor workspace{workspace_.get(), DType::f32, workspace_bytes / (ranks * size_of(DType::f32)), ranks, ranks};
  const int64_t most_bands = divide_up(wanted_blocks, strips);
  const int64_t most_tokens = (workspace.rows / strips - most_bands * strip_width) / tile_size * tile_size;
  // Higher ranks would need a reading for each 16.
  const bool thin =
      std::ranges::all_of(deltas, [](const LoraGradients& delta) { return delta.factor.columns <= ranks; });
  if (!thin || most_tokens < smallest_band) return Backend::lora_backward(result_gradient, deltas, scale);
  const int64_t at_once = even_share(result_gradient.rows, most_tokens, tile_size);
  for (int64_t first = 0; first < result_gradient.rows; first += at_once) {
    launch_both(result_gradient, deltas, scale, first, divide(std::min(at_once, result_gradient.rows - first), strips),
                workspace, stream());
  }
}

}  // namespace pptrain::cuda
