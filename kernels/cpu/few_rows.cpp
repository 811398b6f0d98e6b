// A matmul for so few rows that reading the weights takes much of its time. A thread dequantizes a panel of weights
// into its L1 cache, once for all rows, and multiplies it in tiles of dot products that stay in registers.

#include "blocks.hpp"
#include "decoding.hpp"
#include "pptrain/base/activity.hpp"
#include "rows.hpp"
#include "scratch_matrix.hpp"

namespace pptrain::cpu {
namespace {

constexpr int panel_rows = 8;
constexpr int dot_columns = 4;

using WideLanes = float __attribute__((vector_size(2 * sizeof(Lanes)), aligned(sizeof(float)), may_alias));
using Quad = float __attribute__((vector_size(dot_columns * sizeof(float)), aligned(sizeof(float)), may_alias));

/// The result's columns that a panel gives.
struct PanelJob {
  Tensor input;
  Tensor weights;
  float scale;
  float* result;
  int64_t result_stride;
};

// Everything is inlined, so that it gets the instructions of the function that it starts from.

/// `wide` is whether the sums have twice the lanes.
template <bool wide>
struct DotSums {
  Lanes columns[dot_columns] = {};  // NOLINT(modernize-avoid-c-arrays): std::array would drop the attributes

  [[gnu::always_inline]] void add(int column, const float* left, const float* right) {
    columns[column] += *reinterpret_cast<const Lanes*>(left) * *reinterpret_cast<const Lanes*>(right);
  }
  [[gnu::always_inline]] Quad totals() const {
    const auto& [a, b, c, d] = columns;
    const auto add_pairs = [](Lanes x, Lanes y) {
      return __builtin_shufflevector(x, y, 0, 2, 8, 10, 4, 6, 12, 14) +
             __builtin_shufflevector(x, y, 1, 3, 9, 11, 5, 7, 13, 15);
    };
    const Lanes halves = add_pairs(add_pairs(a, b), add_pairs(c, d));
    return __builtin_shufflevector(halves, halves, 0, 1, 2, 3) + __builtin_shufflevector(halves, halves, 4, 5, 6, 7);
  }
};

template <>
struct DotSums<true> {
  WideLanes columns[dot_columns] = {};  // NOLINT(modernize-avoid-c-arrays)

  [[gnu::always_inline]] void add(int column, const float* left, const float* right) {
    columns[column] += *reinterpret_cast<const WideLanes*>(left) * *reinterpret_cast<const WideLanes*>(right);
  }
  [[gnu::always_inline]] Quad totals() const {
    DotSums<false> folded;
    for (int i = 0; i < dot_columns; ++i) {
      folded.columns[i] = __builtin_shufflevector(columns[i], columns[i], 0, 1, 2, 3, 4, 5, 6, 7) +
                          __builtin_shufflevector(columns[i], columns[i], 8, 9, 10, 11, 12, 13, 14, 15);
    }
    return folded.totals();
  }
};

template <bool wide, int rows>
[[gnu::always_inline]] inline void multiply_dot_tile(const PanelJob& job, int64_t first_row, int64_t first_column) {
  std::array<DotSums<wide>, rows> sums;
  for (int64_t k = 0; k < job.input.columns; k += wide ? 2 * lanes : lanes) {
#pragma GCC unroll 24
    for (int i = 0; i < rows * dot_columns; ++i) {
      sums[i / dot_columns].add(i % dot_columns, job.input.row<float>(first_row + i / dot_columns) + k,
                                job.weights.row<float>(first_column + i % dot_columns) + k);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < rows; ++row) {
    *reinterpret_cast<Quad*>(job.result + (first_row + row) * job.result_stride + first_column) =
        sums[row].totals() * job.scale;
  }
}

/// From `first_row` on, in tiles of `rows` as far as those go, and then in lower ones.
template <bool wide, int rows>
[[gnu::always_inline]] inline void multiply_panel(const PanelJob& job, int64_t first_row = 0) {
  for (; first_row + rows <= job.input.rows; first_row += rows) {
    for (int64_t column = 0; column < panel_rows; column += dot_columns)
      multiply_dot_tile<wide, rows>(job, first_row, column);
  }
  if constexpr (rows > 1) multiply_panel<wide, rows - 1>(job, first_row);
}

void multiply_narrow_panel(const PanelJob& job) { multiply_panel<false, 3>(job); }

#ifdef __AVX2__
[[gnu::target("avx512f,avx512vl")]] void multiply_wide_panel(const PanelJob& job) { multiply_panel<true, 6>(job); }
#endif

auto panel_kernel([[maybe_unused]] int64_t depth) {
#ifdef __AVX2__
  if (depth % (2 * int64_t{lanes}) == 0 && __builtin_cpu_supports("avx512vl")) return multiply_wide_panel;
#endif
  return multiply_narrow_panel;
}

}  // namespace

void multiply_few_rows(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result) {
  expect(input.columns % lanes == 0 && result.columns % panel_rows == 0, "widths that are multiples of 8");
  note_progress();
  const auto multiply = panel_kernel(input.columns);
  for_each_row(result.columns / panel_rows, [&](int64_t panel) {
    thread_local AlignedBuffer buffer;
    const int64_t first = panel * panel_rows;
    const bool is_quantized = matrix.quantization != Quantization::none;
    const Tensor weights =
        is_quantized ? matrix_in(buffer, panel_rows, input.columns) : matrix.values.row_range(first, panel_rows);
    for (int64_t row = 0; is_quantized && row < panel_rows; ++row)
      dequantize_row(matrix, first + row, weights.row<float>(row));
    multiply({input, weights, matrix.output_scale, result.row<float>() + first, result.stride});
  });
}

}  // namespace pptrain::cpu
