#include <fmt/format.h>

#include "trial.hpp"

namespace pptrain {
namespace {

constexpr float epsilon = 1e-3F;

Matrix sum_of(const Matrix& a, const Matrix& b) {
  return {a.rows, a.columns, [&](int64_t row, int64_t column) { return a(row, column) + b(row, column); }};
}

/// A column with the mean of each row's terms.
Matrix row_means(const Matrix& like, const std::function<double(int64_t, int64_t)>& term) {
  return {like.rows, 1, [&](int64_t row, int64_t) {
            double sum = 0;
            for (int64_t column = 0; column < like.columns; ++column) sum += term(row, column);
            return sum / static_cast<double>(like.columns);
          }};
}

Matrix rms_of(const Matrix& x) {
  Matrix rms = row_means(x, [&](int64_t row, int64_t column) { return x(row, column) * x(row, column) + epsilon; });
  for (double& value : rms.values) value = std::sqrt(value);
  return rms;
}

Matrix normalized(const Matrix& x, const Matrix& weight) {
  const Matrix rms = rms_of(x);
  return {x.rows, x.columns,
          [&](int64_t row, int64_t column) { return x(row, column) / rms(row, 0) * weight(0, column); }};
}

void check_norm(Trial& trial, int64_t rows, int64_t columns) {
  trial.begin(fmt::format("norm {} x {}", rows, columns));
  const Matrix x = trial.random(rows, columns, 0.3);
  const Matrix branch = trial.random(rows, columns);
  const Matrix weight = trial.random(1, columns, 2, DType::f32);
  const RmsNorm norm{trial.put(weight, DType::f32), epsilon};

  const Tensor sum = trial.blank(rows, columns);
  trial.backend.add(trial.put(x), {trial.put(branch)}, sum);
  trial.compare("add", sum, sum_of(x, branch));
  const Tensor output = trial.blank(rows, columns);
  trial.backend.normalize(trial.put(x), norm, {output});
  trial.compare("forward", output, normalized(x, weight));
  const Tensor fused_sum = trial.blank(rows, columns);
  trial.backend.add_normalize(trial.put(x), {trial.put(branch)}, fused_sum, norm, {output});
  trial.compare("fused sum", fused_sum, sum_of(x, branch));
  trial.compare("fused forward", output, normalized(trial.get(sum), weight));

  const Matrix incoming = trial.random(rows, columns);
  const Matrix rms = rms_of(x);
  const auto weighted = [&](int64_t row, int64_t column) { return incoming(row, column) * weight(0, column); };
  const Matrix overlap =
      row_means(x, [&](int64_t row, int64_t column) { return weighted(row, column) * x(row, column); });
  const Tensor gradient = trial.put(branch);
  trial.backend.normalize_backward(trial.put(x), norm, {trial.put(incoming)}, {gradient});
  trial.compare("backward", gradient, {rows, columns, [&](int64_t row, int64_t column) {
                                         return branch(row, column) + weighted(row, column) / rms(row, 0) -
                                                x(row, column) * overlap(row, 0) / std::pow(rms(row, 0), 3);
                                       }});
}

void check_gate(Trial& trial, int64_t rows, int64_t width) {
  trial.begin(fmt::format("gate {} x {}", rows, width));
  Matrix both = trial.random(rows, 2 * width, 6);
  both(0, 0) = -128;  // its exponential overflows
  const Matrix incoming = trial.random(rows, width);
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  const Tensor stored = trial.put(both);
  const Tensor output = trial.blank(rows, width);
  trial.backend.gate({stored}, {output});
  trial.compare("forward", output, {rows, width, [&](int64_t row, int64_t column) {
                                      return silu(both(row, column)) * both(row, width + column);
                                    }});
  trial.backend.gate_backward({trial.put(incoming)}, {stored});
  trial.compare("backward", stored, {rows, 2 * width, [&](int64_t row, int64_t column) {
                                       const double gate = both(row, column % width);
                                       const double slope = (silu(gate + 1e-5) - silu(gate - 1e-5)) / 2e-5;
                                       return incoming(row, column % width) *
                                              (column < width ? slope * both(row, width + column) : silu(gate));
                                     }});
}

void check_rotate(Trial& trial, int64_t rows, HeadShape heads) {
  trial.begin(
      fmt::format("rotate {} tokens, {} + {} heads of {}", rows, heads.query_heads, heads.key_heads, heads.size));
  const int64_t half = heads.size / 2;
  const Matrix table = trial.random(11, heads.size, 1, DType::f32);
  const Matrix qkv = trial.random(rows, heads.qkv_width());
  std::vector<int32_t> positions(rows);
  for (int32_t& position : positions) position = trial.random_below(table.rows);
  for (const double sign : {1, -1}) {
    const Tensor stored = trial.put(qkv);
    trial.backend.rotate({stored}, {heads, trial.put(positions), trial.put(table, DType::f32)},
                         sign > 0 ? Direction::forward : Direction::backward);
    trial.compare(sign > 0 ? "forward" : "backward", stored,
                  {rows, qkv.columns, [&](int64_t row, int64_t column) {
                     if (column >= heads.query_width() + heads.key_width()) return qkv(row, column);
                     const double partner =
                         column % heads.size < half ? -qkv(row, column + half) : qkv(row, column - half);
                     return qkv(row, column) * table(positions[row], column % half) +
                            sign * partner * table(positions[row], half + column % half);
                   }});
  }
}

void check_dropout(Trial& trial, int64_t rows, int64_t columns) {
  trial.begin(fmt::format("dropout {} x {}", rows, columns));
  const DropoutMask mask{random_key(trial.random_below(1000), "mask"), 0.3F};
  std::vector<int32_t> keys(rows);
  for (int32_t& key : keys) key = trial.random_below(int64_t{1} << 32);
  const Matrix input = trial.random(rows, columns);
  const Matrix kept{rows, columns, [&](int64_t row, int64_t column) {
                      const uint64_t drawn = mask.draw(keys[row], column / DropoutMask::group);
                      return input(row, column) * mask.factor(drawn, static_cast<int>(column % DropoutMask::group));
                    }};
  const Tensor replaced = trial.blank(rows, columns);
  trial.backend.drop(trial.put(input), {mask, trial.put(keys)}, replaced, Write::replace);
  trial.compare("replace", replaced, kept);
  const Tensor added = trial.put(input);
  trial.backend.drop(trial.put(input), {mask, trial.put(keys)}, added, Write::add);
  trial.compare("add", added, sum_of(input, kept));
}

}  // namespace

void check_row_operations(Trial& trial, Depth depth) {
  std::vector<std::pair<int64_t, int64_t>> sizes{{3, 328}};
  if (depth == Depth::full) sizes.insert(sizes.end(), {{1, 8}, {67, 576}, {5, 8200}});
  for (const auto& [rows, columns] : sizes) {
    check_norm(trial, rows, columns);
    check_gate(trial, rows, columns);
    check_dropout(trial, rows, columns);
  }
  check_rotate(trial, 5, {3, 1, 64});
  if (depth == Depth::full) check_rotate(trial, 77, {6, 2, 128});
}

}  // namespace pptrain
