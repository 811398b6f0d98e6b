#include <fmt/format.h>

#include <numbers>

#include "row_references.hpp"

namespace pptrain {
namespace {

void check_norm(Trial& trial, int64_t rows, int64_t columns, bool centered) {
  trial.begin(fmt::format("{}norm {} x {}", centered ? "centered " : "", rows, columns));
  const Matrix input = trial.random(rows, columns, 0.3);
  const Matrix weights = trial.random(1, columns, 2, DType::f32);
  const Norm norm{trial.put(weights, DType::f32), NormReference::epsilon, centered};
  const NormReference reference(input, weights, centered);
  const MatmulInput output = int8_input(trial, trial.blank(rows, columns));
  trial.backend.normalize(trial.put(input), norm, output);
  trial.compare("forward", output.values, reference.forward());
  check_measured(trial, "forward", output);

  const Matrix incoming = trial.random(rows, columns);
  const Matrix wanted = reference.backward(incoming);
  const Tensor in_place = trial.put(incoming);
  trial.backend.normalize_backward(trial.put(input), norm, in_place, {in_place}, Write::replace);
  trial.compare("backward in place", in_place, wanted);
  const Matrix residual = trial.random(rows, columns);
  const MatmulInput gradient = int8_input(trial, trial.put(residual));
  trial.backend.normalize_backward(trial.put(input), norm, trial.put(incoming), gradient, Write::add);
  trial.compare("backward", gradient.values, sum_of(residual, wanted));
  check_measured(trial, "backward", gradient);
}

void check_folded_norm(Trial& trial, int64_t rows, int64_t columns, const std::vector<int64_t>& ranks, bool masked) {
  if (!folds(trial, columns)) return;
  trial.begin(
      fmt::format("folded norm {} x {} with {} {}deltas", rows, columns, ranks.size(), masked ? "masked " : ""));
  const Matrix input = trial.random(rows, columns, 3);
  const Matrix weights = trial.random(1, columns, 2);
  const NormReference reference(input, weights, false);
  const RandomEpilogue incoming(trial, rows, columns,
                                ranks.empty() ? EpilogueCase{} : backward_epilogue(columns, ranks, masked));
  const Matrix residual = trial.random(rows, columns);
  const MatmulInput gradient = int8_input(trial, trial.put(residual));
  trial.backend.folded_norm_backward({trial.put(input),
                                      {},
                                      {trial.put(weights, DType::f32)},
                                      trial.put(reference.inverse_rms(), DType::f32),
                                      trial.put(row_dots(incoming.result, reference.forward()), DType::f32)},
                                     incoming.epilogue, gradient);
  trial.compare("backward", gradient.values, sum_of(residual, reference.backward(incoming.result)));
  incoming.check_gradients(trial, reference.forward());
  check_measured(trial, "backward", gradient);
}

void check_add(Trial& trial, int64_t rows, int64_t columns, const EpilogueCase& shape) {
  trial.begin(fmt::format("add {} x {} with {} deltas", rows, columns, shape.deltas.size()));
  const Matrix residual = trial.random(rows, columns);
  const RandomEpilogue branch(trial, rows, columns, shape);
  MatmulInput sum = int8_input(trial, trial.blank(rows, columns));
  if (folds(trial, columns)) {
    sum.folded_norm = {trial.put(trial.random(1, columns, 2, DType::f32), DType::f32), NormReference::epsilon};
    sum.inverse_rms = trial.blank(1, rows, DType::f32);
  }
  trial.backend.add(trial.put(residual), branch.epilogue, sum);
  trial.compare("sum", sum.values, sum_of(residual, branch.result));
  check_measured(trial, "sum", sum);
  trial.backend.apply_epilogue(branch.epilogue);
  trial.compare("epilogue", branch.epilogue.values, branch.result);
  trial.backend.add(trial.put(residual), {branch.epilogue.values}, {sum.values});
  trial.compare("plain sum", sum.values, sum_of(residual, trial.get(branch.epilogue.values)));
}

void check_backward_epilogue(Trial& trial, int64_t rows, int64_t columns, int64_t rank, bool masked) {
  trial.begin(fmt::format("{}backward epilogue {} x {} at rank {}", masked ? "masked " : "", rows, columns, rank));
  RandomEpilogue gradient(trial, rows, columns, backward_epilogue(columns, {rank}, masked));
  const Matrix input = trial.random(rows, columns);
  gradient.epilogue.values = gradient.epilogue.forward_input = trial.put(input);
  trial.backend.apply_epilogue(gradient.epilogue);
  trial.compare("result", gradient.epilogue.values, gradient.result);
  gradient.check_gradients(trial, input);
}

/// With a `rank` of 0, the epilogues are awkward ones.
void check_gate(Trial& trial, int64_t rows, int64_t width, bool gelu, int64_t rank, bool masked = false) {
  trial.begin(fmt::format("{} gate {} x {} at rank {}", gelu ? "GELU" : "SiLU", rows, width, rank));
  const auto activate = [&](double x) {
    return gelu ? x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)))
                : x / (1 + std::exp(-x));
  };
  const auto gated = [&](const Matrix& both) {
    return Matrix{rows, width,
                  [&](int64_t row, int64_t column) { return activate(both(row, column)) * both(row, width + column); }};
  };
  const Activation activation = gelu ? gelu_tanh : silu;
  const RandomEpilogue projected(trial, rows, 2 * width,
                                 rank > 0 ? forward_epilogue(2 * width) : awkward_epilogue(2 * width), 4);
  const MatmulInput output = int8_input(trial, trial.blank(rows, width));
  trial.backend.gate(projected.epilogue, activation, true, output);
  trial.compare("kept", projected.epilogue.values, projected.result);
  trial.compare("forward", output.values, gated(trial.get(projected.epilogue.values)));
  check_measured(trial, "forward", output);

  Matrix both = trial.random(rows, 2 * width, 6);
  both(0, 0) = -128;  // its exponential overflows
  const Tensor stored = trial.put(both);
  trial.backend.gate({stored}, activation, false, output);
  trial.compare("plain forward", output.values, gated(both));
  const RandomEpilogue incoming(trial, rows, width,
                                rank > 0 ? backward_epilogue(width, {rank}, masked) : awkward_epilogue(width));
  const MatmulInput gradient = int8_gradient(trial, stored, stored);
  trial.backend.gate_backward(incoming.epilogue, activation, gradient);
  const Matrix wanted{rows, 2 * width, [&](int64_t row, int64_t column) {
                        const double gate = both(row, column % width);
                        const double slope = (activate(gate + 1e-5) - activate(gate - 1e-5)) / 2e-5;
                        return incoming.result(row, column % width) *
                               (column < width ? slope * both(row, width + column) : activate(gate));
                      }};
  trial.compare("backward", stored, wanted, 2);
  if (!gradient.dots.empty()) trial.compare("dots", gradient.dots, row_dots(wanted, both), 4);
  incoming.check_gradients(trial, gated(both));
  check_measured(trial, "backward", gradient);
}

void check_sigmoid_gate(Trial& trial, int64_t rows, int64_t columns) {
  trial.begin(fmt::format("sigmoid gate {} x {}", rows, columns));
  const Matrix gates = trial.random(rows, columns, 6);
  const Matrix values = trial.random(rows, columns);
  const Matrix incoming = trial.random(rows, columns);
  const auto opened = [&](const Matrix& matrix, double sign) {
    return Matrix{rows, columns, [&](int64_t row, int64_t column) {
                    return matrix(row, column) / (1 + std::exp(-sign * gates(row, column)));
                  }};
  };
  const Tensor output = trial.blank(rows, columns);
  trial.backend.sigmoid_gate(trial.put(gates), trial.put(values), output);
  trial.compare("forward", output, opened(values, 1));
  const Tensor gradient = trial.put(incoming);
  trial.backend.sigmoid_gate_backward(trial.put(gates), trial.put(values), gradient, output);
  trial.compare("values", gradient, opened(incoming, 1));
  const Matrix products{rows, columns,
                        [&](int64_t row, int64_t column) { return incoming(row, column) * values(row, column); }};
  trial.compare("gates", output, opened(opened(products, 1), -1));
}

void check_dropout(Trial& trial, int64_t rows, int64_t columns) {
  trial.begin(fmt::format("dropout {} x {}", rows, columns));
  const RandomDropout dropout(trial, rows, columns);
  const DropoutMask mask = random_mask(trial);
  const Matrix input = trial.random(rows, columns);
  trial.backend.drop(trial.put(input), mask, dropout.context);
  trial.compare_exactly("kept", dropout.context.scratch, dropout.apply(mask, input));
}

/// What the kernels that keep LoRA's factors in registers take.
void check_thin_cases(Trial& trial, int64_t rows, int64_t columns, bool masked) {
  check_add(trial, rows, columns, forward_epilogue(columns));
  check_gate(trial, rows, columns, false, 16, masked);
  check_backward_epilogue(trial, rows, columns, masked ? 8 : 16, masked);
  check_folded_norm(trial, rows, columns, {16, 16, 16}, masked);
}

}  // namespace

void check_row_operations(Trial& trial, Depth depth) {
  std::vector<std::pair<int64_t, int64_t>> sizes{{3, 192}};
  if (depth == Depth::full) sizes.insert(sizes.end(), {{1, 8}, {67, 328}, {5, 8448}});
  for (const auto& [wanted_rows, columns] : sizes) {
    const int64_t rows = trial.tile_rows(wanted_rows);
    for (const bool variant : {false, true}) {
      check_norm(trial, rows, columns, variant);
      check_gate(trial, rows, columns, variant, 0);
    }
    check_add(trial, rows, columns, awkward_epilogue(columns));
    check_sigmoid_gate(trial, wanted_rows, columns);
    check_dropout(trial, wanted_rows, columns);
  }
  check_thin_cases(trial, trial.tile_rows(3), strip_width, false);
  if (depth == Depth::quick) return;
  const int64_t rows = trial.tile_rows(131);
  check_thin_cases(trial, rows, 768, false);
  check_thin_cases(trial, rows, 512, true);
  check_gate(trial, trial.tile_rows(19), 256, true, 8);
  check_gate(trial, trial.tile_rows(19), 320, false, 64, true);
  check_backward_epilogue(trial, trial.tile_rows(19), 328, 24, true);
  for (const bool masked : {false, true}) check_folded_norm(trial, trial.tile_rows(35), 256, {8, 16}, masked);
  check_folded_norm(trial, trial.tile_rows(3), 512, {}, false);
}

}  // namespace pptrain
