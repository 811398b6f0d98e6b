// The int8 GEMM for AVX2. `vpmaddubsw` leaves sums of two products in 16 bits. oneDNN widens each to 32 bits at once,
// which doubles the work of the multiply units. Here 16 products are accumulated before they are widened, wherever the
// norms of the two inputs prove that the sum fits (Cauchy-Schwarz). After the Hadamard transform it nearly always does.

#include "avx2_gemm.hpp"

#include "cpu_backend.hpp"
#include "pptrain/base/expect.hpp"
#include "rows.hpp"

#ifdef __AVX2__
#include <immintrin.h>

namespace pptrain::cpu {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): a template would drop the attributes of __m256i

constexpr int steps = 8;  // each takes four codes, two for each of a result's two 16-bit accumulators
constexpr int group_depth = 4 * steps;
constexpr int64_t chunk_groups = 32;  // so that a panel stays in the L1 cache
constexpr int tile_rows = 6;
constexpr int panel_vectors = 2;
constexpr int panel_width = 8 * panel_vectors;

/// 32 codes from each of up to eight rows.
struct Group {
  /// Rows past the end repeat the last.
  void read(const Tensor& codes, int64_t first_row, int64_t count, int64_t first_depth) {
    // As floats, because Eigen transposes those in registers.
    Eigen::Map<Eigen::Matrix<float, steps, 8>, Eigen::Aligned32> words(reinterpret_cast<float*>(quads));
    for (int64_t i = 0; i < 8; ++i) {
      const int64_t row = std::min(first_row + std::min(i, count - 1), codes.rows - 1);
      quads[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes.row<uint8_t>(row) + first_depth));
    }
    words.transposeInPlace();
  }

  /// The largest squared norm of the codes that go into one 16-bit accumulator.
  int32_t largest_squares(uint8_t offset) const {
    __v8si low{};
    __v8si high{};
    for (const __m256i& quad : quads) {
      const __m256i sizes = _mm256_abs_epi8(_mm256_sub_epi8(quad, _mm256_set1_epi8(static_cast<char>(offset))));
      const auto pairs = reinterpret_cast<__v8si>(_mm256_maddubs_epi16(sizes, sizes));
      low += pairs & 0xffff;
      high += pairs >> 16;
    }
    const __v8si larger = low > high ? low : high;
    return Eigen::Map<const Eigen::Array<int32_t, 8, 1>>(reinterpret_cast<const int32_t*>(&larger)).maxCoeff();
  }

  __m256i quads[steps];  ///< each holds four codes of every row
};

struct TileGroup {
  Group rows;
  int64_t squares;
};

struct PanelGroup {
  Group columns[panel_vectors];
  __m256i start[panel_vectors];  ///< cancels the input's offset in a whole group's 16-bit accumulators
  int64_t squares;
};

/// What the input's offset adds to the 16-bit accumulators in one step, negated.
__m256i without_offset(__m256i weights) {
  return _mm256_sub_epi16(__m256i{}, _mm256_maddubs_epi16(_mm256_set1_epi8(static_cast<char>(input_offset)), weights));
}

void read_panel_group(const Tensor& weights, int64_t first_column, int64_t first_depth, PanelGroup& panel) {
  panel.squares = 0;
  for (int64_t v = 0; v < panel_vectors; ++v) {
    panel.columns[v].read(weights, first_column + 8 * v, 8, first_depth);
    panel.squares = std::max<int64_t>(panel.squares, panel.columns[v].largest_squares(0));
    panel.start[v] = __m256i{};
    for (const __m256i& quad : panel.columns[v].quads)
      panel.start[v] = _mm256_add_epi16(panel.start[v], without_offset(quad));
  }
}

struct Accumulator {
  __m256i vectors[tile_rows][panel_vectors];
};

/// Adds `count` steps in 16 bits. They may wrap around on the way, as long as their true sum fits.
template <int count>
[[gnu::always_inline]] inline void add_steps(const Group& rows, const PanelGroup& panel, int first,
                                             const __m256i* start, Accumulator& wide) {
  __m256i narrow[tile_rows][panel_vectors];
#pragma GCC unroll 8
  for (int step = 0; step < count; ++step) {
    // The empty asm statements keep values in registers, where GCC would load them again or reorder the sums and spill.
    __m256i weights[panel_vectors] = {panel.columns[0].quads[first + step], panel.columns[1].quads[first + step]};
    asm volatile("" : "+x"(weights[0]), "+x"(weights[1]));
#pragma GCC unroll 8
    for (int row = 0; row < tile_rows; ++row) {
      const __m256i codes = _mm256_broadcastd_epi32(
          _mm_loadu_si32(reinterpret_cast<const std::byte*>(&rows.quads[first + step]) + sizeof(int32_t) * row));
#pragma GCC unroll 2
      for (int v = 0; v < panel_vectors; ++v) {
        narrow[row][v] =
            _mm256_add_epi16(step == 0 ? start[v] : narrow[row][v], _mm256_maddubs_epi16(codes, weights[v]));
        asm volatile("" : "+x"(narrow[row][v]));
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < tile_rows * panel_vectors; ++i) {
    __m256i& sum = wide.vectors[i / panel_vectors][i % panel_vectors];
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(narrow[i / panel_vectors][i % panel_vectors], _mm256_set1_epi16(1)));
  }
}

[[gnu::noinline]] void add_groups(const TileGroup* tile, std::span<const PanelGroup> groups, Accumulator& wide) {
  for (const PanelGroup& panel : groups) {
    if (tile->squares * panel.squares <= int64_t{INT16_MAX} * INT16_MAX) [[likely]] {
      add_steps<steps>(tile->rows, panel, 0, panel.start, wide);
    } else {
#pragma GCC unroll 1
      for (int step = 0; step < steps; ++step) {
        const __m256i start[] = {without_offset(panel.columns[0].quads[step]),
                                 without_offset(panel.columns[1].quads[step])};
        add_steps<1>(tile->rows, panel, step, start, wide);
      }
    }
    ++tile;
  }
}

void gemm_tile(const TileGroup* tile, std::span<const PanelGroup> panel, const Tensor& result, int64_t first_row,
               int64_t first_column, Write write) {
  const int64_t rows = std::min<int64_t>(tile_rows, result.rows - first_row);
  const auto place = [&](int64_t row) { return result.row<int32_t>(first_row + row) + first_column; };
  for (int64_t row = 0; row < rows; ++row) __builtin_prefetch(place(row), 1);
  Accumulator wide;
#pragma GCC unroll 8  // or else it becomes a string instruction, which is slow to start
  for (auto& row : wide.vectors) row[0] = row[1] = __m256i{};
  add_groups(tile, panel, wide);
  using Line = Eigen::Array<int32_t, panel_width, 1>;
  for (int64_t row = 0; row < rows; ++row) {
    const Eigen::Map<const Line> found(reinterpret_cast<const int32_t*>(wide.vectors[row]));
    Eigen::Map<Line> stored(place(row));
    write == Write::add ? stored += found : stored = found;
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace

void avx2_int8_gemm(const Tensor& input, const Tensor& weights, const Tensor& result) {
  expect(input.columns % group_depth == 0 && result.columns % panel_width == 0, "whole groups and panels");
  const int64_t tile_count = divide_up(result.rows, tile_rows);
  thread_local std::vector<TileGroup> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), tile_count * chunk_groups));
  TileGroup* tiles = buffer.data();
  for (int64_t first = 0; first < input.columns; first += chunk_groups * group_depth) {
    const int64_t groups = std::min(chunk_groups, (input.columns - first) / group_depth);
    for_each_row(tile_count, [&](int64_t tile) {
      for (int64_t i = 0; i < groups; ++i) {
        TileGroup& group = tiles[tile * groups + i];
        group.rows.read(input, tile * tile_rows, tile_rows, first + i * group_depth);
        group.squares = group.rows.largest_squares(input_offset);
      }
    });
    for_each_row(result.columns / panel_width, [&](int64_t index) {
      std::array<PanelGroup, chunk_groups> panel;
      for (int64_t i = 0; i < groups; ++i)
        read_panel_group(weights, index * panel_width, first + i * group_depth, panel[i]);
      for (int64_t tile = 0; tile < tile_count; ++tile) {
        gemm_tile(tiles + tile * groups, std::span(panel).first(groups), result, tile * tile_rows, index * panel_width,
                  first == 0 ? Write::replace : Write::add);
      }
    });
  }
}

}  // namespace pptrain::cpu
#endif
