// The pass over a matmul's input: its codes, and LoRA's thin matmuls.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "row_references.hpp"

namespace pptrain {
namespace {

/// Against the Hadamard transform by its definition.
void check_codes(Trial& trial, const Tensor& codes, const Tensor& absmax, const Matrix& values) {
  if (codes.empty()) return;
  const int64_t size = hadamard_size(values.columns);
  const Matrix wanted{values.rows, values.columns, [&](int64_t row, int64_t column) {
                        double sum = 0;
                        for (int64_t i = 0; i < size; ++i)
                          sum += values(row, column / size * size + i) *
                                 (std::popcount<uint64_t>(i & column) % 2 == 0 ? 1 : -1);
                        return sum;
                      }};
  const Matrix bytes = trial.get(codes);
  const Matrix scales = trial.get(absmax);
  const Matrix decoded{values.rows, values.columns, [&](int64_t row, int64_t column) {
                         // The CPU's codes are unsigned.
                         const double byte = bytes(row, column);
                         const double code =
                             trial.backend.kind() == DeviceKind::cpu ? byte - 128 : byte - (byte >= 128 ? 256 : 0);
                         return code * scales(0, row) / input_levels;
                       }};
  // Half a step, for an absmax of up to six deviations, and the transform's own rounding.
  trial.compare_within("codes", trial.put(decoded, DType::f32), wanted, 5 / input_levels);
}

Tensor room_for_codes(Trial& trial, const MatmulInput& input) {
  return input.absmax.empty() ? Tensor{} : trial.blank(input.values.rows, input.values.columns, DType::i8);
}

void check_forward_input(Trial& trial, int64_t rows, int64_t columns, const std::vector<int64_t>& ranks, bool masked) {
  const bool folded =
      folds(trial, columns) && std::ranges::max(ranks) <= group_ranks * static_cast<int64_t>(most_deltas);
  trial.begin(fmt::format("{}input {} x {} at ranks {}", masked ? "masked " : "", rows, columns, ranks));
  const Matrix stored = trial.random(rows, columns, 3);
  const Matrix weights = trial.random(1, columns, 2);
  const NormReference norm(stored, weights, false);
  const Matrix values = folded ? norm.forward() : stored;
  const RandomDropout dropout(trial, rows, columns);
  MatmulInput input = int8_input(trial, trial.put(stored));
  InputPreparation preparation{room_for_codes(trial, input), {}, 1.5F, dropout.context};
  if (folded) {
    input.folded_norm = {trial.put(weights, DType::f32), NormReference::epsilon};
    input.inverse_rms = trial.blank(1, rows, DType::f32);
    preparation.saved_inverse_rms = trial.blank(1, rows, DType::f32);
  }
  std::vector<Matrix> wanted;
  for (const int64_t rank : ranks) {
    const Matrix factor = trial.random(columns, rank);
    const DropoutMask mask = masked ? random_mask(trial) : DropoutMask{};
    preparation.thin_matmuls.push_back({trial.put(factor), trial.blank(rows, rank), 0, mask});
    wanted.push_back(matmul_of(dropout.apply(mask, values), factor, 1.5, {rows, rank}));
  }
  trial.backend.measure_input(input);
  trial.backend.prepare_input(input, preparation);
  check_codes(trial, preparation.codes, input.absmax, values);
  for (size_t i = 0; i < ranks.size(); ++i) trial.compare("low", preparation.thin_matmuls[i].result, wanted[i], 2);
  if (folded) trial.compare("1 / rms", preparation.saved_inverse_rms, norm.inverse_rms());
}

/// The projections lie `gap` columns apart, and share their two matrices of tokens, as those of a stacked matmul do.
void check_backward_input(Trial& trial, int64_t rows, int64_t rank, const std::vector<int64_t>& widths, int64_t gap) {
  trial.begin(fmt::format("gradient of {} tokens, for projections of {} at rank {}", rows, widths, rank));
  int64_t columns = -gap;
  for (const int64_t width : widths) columns += width + gap;
  const Matrix incoming = trial.random(rows, columns);
  const Matrix lows = trial.random(rows, rank * std::ssize(widths));
  const Tensor stored_lows = trial.put(lows);
  const Tensor low_gradients = trial.blank(rows, lows.columns);
  const MatmulInput input = int8_input(trial, trial.put(incoming));
  InputPreparation preparation{room_for_codes(trial, input), {}, 1.5F};
  std::vector<std::pair<Matrix, Matrix>> wanted;
  for (int64_t i = 0, first = 0; i < std::ssize(widths); first += widths[i++] + gap) {
    const Matrix factor = trial.random(widths[i], rank);
    const Matrix before = trial.random(widths[i], rank, 1, DType::f32);
    const Matrix own = columns_of(incoming, first, widths[i]);
    preparation.thin_matmuls.push_back({trial.put(factor),
                                        low_gradients.column_range(i * rank, rank),
                                        first,
                                        {},
                                        trial.put(before, DType::f32),
                                        stored_lows.column_range(i * rank, rank)});
    wanted.emplace_back(matmul_of(own, factor, 1.5, {rows, rank}),
                        matmul_of(transposed(own), columns_of(lows, i * rank, rank), 1, before));
  }
  trial.backend.measure_input(input);
  trial.backend.prepare_input(input, preparation);
  check_codes(trial, preparation.codes, input.absmax, incoming);
  trial.compare("low", low_gradients,
                {rows, lows.columns,
                 [&](int64_t row, int64_t column) { return wanted[column / rank].first(row, column % rank); }},
                2);
  for (size_t i = 0; i < widths.size(); ++i)
    trial.compare("factor", preparation.thin_matmuls[i].factor_gradient, wanted[i].second, 16);
}

}  // namespace

void check_inputs(Trial& trial, Depth depth) {
  check_forward_input(trial, trial.tile_rows(3), 256, {48}, false);
  check_backward_input(trial, trial.tile_rows(9), 16, {128, 64}, 0);
  if (depth == Depth::quick) return;
  check_forward_input(trial, trial.tile_rows(131), 1280, {16}, false);
  check_forward_input(trial, trial.tile_rows(67), 328, {24}, false);
  check_forward_input(trial, trial.tile_rows(19), 576, {64}, false);
  for (const std::vector<int64_t>& ranks : {std::vector<int64_t>{8}, {16, 16}, {16, 8, 16}})
    check_forward_input(trial, trial.tile_rows(35), 768, ranks, true);
  check_forward_input(trial, trial.tile_rows(5), 192, {32, 32}, true);
  check_backward_input(trial, trial.tile_rows(200), 16, {1160, 72, 512}, 8);
  check_backward_input(trial, trial.tile_rows(131), 8, {768, 256}, 256);
  check_backward_input(trial, trial.tile_rows(9), 16, {128, 64, 64}, 0);
  check_backward_input(trial, trial.tile_rows(9), 24, {72, 8}, 8);
}

}  // namespace pptrain
