#include <fmt/format.h>

#include <numbers>

#include "trial.hpp"

namespace pptrain {
namespace {

constexpr float epsilon = 1e-3F;

Matrix sum_of(const Matrix& a, const Matrix& b) {
  return {a.rows, a.columns, [&](int64_t row, int64_t column) { return a(row, column) + b(row, column); }};
}

/// A column with the mean of `value_at` over each row.
Matrix row_means(const Matrix& like, const std::function<double(int64_t, int64_t)>& value_at) {
  return {like.rows, 1, [&](int64_t row, int64_t) {
            double sum = 0;
            for (int64_t column = 0; column < like.columns; ++column) sum += value_at(row, column);
            return sum / static_cast<double>(like.columns);
          }};
}

Matrix centred(const Matrix& x, bool centered) {
  const Matrix means = row_means(x, [&](int64_t row, int64_t column) { return centered ? x(row, column) : 0; });
  return {x.rows, x.columns, [&](int64_t row, int64_t column) { return x(row, column) - means(row, 0); }};
}

/// An operation must leave the same codes as `quantize_input` makes of its values.
void check_codes(Trial& trial, std::string_view what, const QuantizedInput& written) {
  if (written.codes.empty()) return;
  const QuantizedInput again{written.values, trial.blank(written.values.rows, written.values.columns, DType::i8),
                             trial.blank(1, written.values.rows, DType::f32)};
  trial.backend.quantize_input(again);
  trial.compare_exactly(fmt::format("{} codes", what), written.codes, trial.get(again.codes));
  trial.compare_exactly(fmt::format("{} scales", what), written.absmax, trial.get(again.absmax));
}

/// With room for codes, if its width allows them.
QuantizedInput with_room_for_codes(Trial& trial, const Tensor& values) {
  if (values.columns % block_size != 0) return {values};
  return {values, trial.blank(values.rows, values.columns, DType::i8), trial.blank(1, values.rows, DType::f32)};
}

/// With a `period` above 1, its last row passes unchanged.
void check_norm(Trial& trial, int64_t rows, int64_t columns, bool centered, int period) {
  trial.begin(fmt::format("{}norm {} x {}", centered ? "centered " : "", rows, columns));
  const Matrix input = trial.random(rows, columns, 0.3);
  const Matrix weights = trial.random(std::max(1, period - 1), columns, 2, DType::f32);
  const Norm norm{trial.put(weights, DType::f32), epsilon, centered, period};
  const auto passes = [&](int64_t row) { return row % period >= weights.rows; };
  const auto weight = [&](int64_t row, int64_t column) { return passes(row) ? 1 : weights(row % period, column); };
  const auto room_for = [&](const Tensor& values) {
    return period > 1 ? QuantizedInput{values} : with_room_for_codes(trial, values);
  };
  const Matrix x = centred(input, centered);
  const Matrix variance =
      row_means(x, [&](int64_t row, int64_t column) { return x(row, column) * x(row, column) + epsilon; });
  const auto rms = [&](int64_t row) { return std::sqrt(variance(row, 0)); };

  const QuantizedInput output = room_for(trial.blank(rows, columns));
  trial.backend.normalize(trial.put(input), norm, output);
  trial.compare("forward", output.values, {rows, columns, [&](int64_t row, int64_t column) {
                                             return passes(row) ? input(row, column)
                                                                : x(row, column) / rms(row) * weight(row, column);
                                           }});
  check_codes(trial, "forward", output);

  const Matrix incoming = trial.random(rows, columns);
  const Matrix weighted =
      centred({rows, columns, [&](int64_t row, int64_t column) { return incoming(row, column) * weight(row, column); }},
              centered);
  const Matrix overlap =
      row_means(x, [&](int64_t row, int64_t column) { return weighted(row, column) * x(row, column); });
  const Matrix wanted{
      rows, columns, [&](int64_t row, int64_t column) {
        return passes(row) ? incoming(row, column)
                           : (weighted(row, column) - x(row, column) * overlap(row, 0) / variance(row, 0)) / rms(row);
      }};
  const Tensor in_place = trial.put(incoming);
  trial.backend.normalize_backward(trial.put(input), norm, in_place, {in_place}, Write::replace);
  trial.compare("backward in place", in_place, wanted);
  if (period > 1) return;
  const Matrix residual = trial.random(rows, columns);
  const QuantizedInput gradient = room_for(trial.put(residual));
  trial.backend.normalize_backward(trial.put(input), norm, trial.put(incoming), gradient, Write::add);
  trial.compare("backward", gradient.values, sum_of(residual, wanted));
  check_codes(trial, "backward", gradient);
}

void check_add(Trial& trial, int64_t rows, int64_t columns) {
  trial.begin(fmt::format("add {} x {}", rows, columns));
  const Matrix residual = trial.random(rows, columns);
  const auto [epilogue, branch] = random_epilogue(trial, rows, columns);
  const Tensor sum = trial.blank(rows, columns);
  trial.backend.add(trial.put(residual), epilogue, sum);
  trial.compare("sum", sum, sum_of(residual, branch));
  trial.backend.apply_epilogue(epilogue);
  trial.compare("epilogue", epilogue.values, branch);
  trial.backend.add(trial.put(residual), {epilogue.values}, sum);
  trial.compare("plain sum", sum, sum_of(residual, trial.get(epilogue.values)));
}

void check_gate(Trial& trial, int64_t rows, int64_t width, bool gelu) {
  trial.begin(fmt::format("{} gate {} x {}", gelu ? "GELU" : "SiLU", rows, width));
  const auto activate = [&](double x) {
    return gelu ? x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)))
                : x / (1 + std::exp(-x));
  };
  const auto gated = [&](const Matrix& both) {
    return Matrix{rows, width,
                  [&](int64_t row, int64_t column) { return activate(both(row, column)) * both(row, width + column); }};
  };
  const Activation activation = gelu ? gelu_tanh : silu;
  const auto [epilogue, finished] = random_epilogue(trial, rows, 2 * width, 4);
  const QuantizedInput output = with_room_for_codes(trial, trial.blank(rows, width));
  trial.backend.gate(epilogue, activation, true, output);
  trial.compare("forward", output.values, gated(finished));
  trial.compare("kept", epilogue.values, finished);
  check_codes(trial, "forward", output);

  Matrix both = trial.random(rows, 2 * width, 6);
  both(0, 0) = -128;  // its exponential overflows
  const QuantizedInput stored = with_room_for_codes(trial, trial.put(both));
  trial.backend.gate({stored.values}, activation, false, output);
  trial.compare("plain forward", output.values, gated(both));
  const auto incoming = random_epilogue(trial, rows, width);
  trial.backend.gate_backward(incoming.first, activation, stored);
  trial.compare("backward", stored.values,
                {rows, 2 * width,
                 [&](int64_t row, int64_t column) {
                   const double gate = both(row, column % width);
                   const double slope = (activate(gate + 1e-5) - activate(gate - 1e-5)) / 2e-5;
                   return incoming.second(row, column % width) *
                          (column < width ? slope * both(row, width + column) : activate(gate));
                 }},
                2);
  check_codes(trial, "backward", stored);
}

void check_rope(Trial& trial, int64_t rows, HeadShape heads, int64_t rotary_width, bool interleaved) {
  trial.begin(fmt::format("RoPE on {} tokens, {} of {} + {} heads of {}", rows, rotary_width, heads.query_heads,
                          heads.key_heads, heads.size));
  const int64_t pairs = rotary_width / 2;
  const Matrix table = trial.random(11, rotary_width, 1, DType::f32);
  std::vector<int32_t> positions(rows);
  for (int32_t& position : positions) position = trial.random_below(table.rows);
  for (const double sign : {1, -1}) {
    auto input = random_epilogue(trial, rows, heads.qkv_width());
    const Matrix& qkv = input.second;
    if (sign < 0) {
      input.second = trial.random(rows, qkv.columns);
      input.first = {trial.put(qkv)};
    }
    trial.backend.apply_rope(input.first, {heads, trial.put(positions), trial.put(table, DType::f32), interleaved},
                             sign > 0 ? Direction::forward : Direction::backward);
    trial.compare(
        sign > 0 ? "forward" : "backward", input.first.values,
        {rows, qkv.columns, [&](int64_t row, int64_t column) {
           const int64_t within = column % heads.size;
           if (column >= heads.query_width() + heads.key_width() || within >= rotary_width) return qkv(row, column);
           const int64_t apart = interleaved ? 1 : pairs;
           const int64_t pair = interleaved ? within / 2 : within % pairs;
           const double partner = within / apart % 2 == 0 ? -qkv(row, column + apart) : qkv(row, column - apart);
           return qkv(row, column) * table(positions[row], pair) + sign * partner * table(positions[row], pairs + pair);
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
  trial.backend.drop(trial.put(input), {mask, trial.put(keys)}, replaced);
  trial.compare("kept", replaced, kept);
}

}  // namespace

void check_row_operations(Trial& trial, Depth depth) {
  std::vector<std::pair<int64_t, int64_t>> sizes{{3, 192}};
  if (depth == Depth::full) sizes.insert(sizes.end(), {{1, 8}, {67, 328}, {5, 8448}});
  for (const auto& [rows, columns] : sizes) {
    for (const bool variant : {false, true}) {
      check_norm(trial, rows, columns, variant, 1);
      check_gate(trial, trial.tile_rows(rows), columns, variant);
    }
    check_add(trial, trial.tile_rows(rows), columns);
    check_dropout(trial, rows, columns);
  }
  check_norm(trial, 7, 128, false, 3);
  check_rope(trial, trial.tile_rows(5), {3, 1, 64}, 64, false);
  if (depth == Depth::quick) return;
  check_rope(trial, trial.tile_rows(77), {6, 2, 128}, 96, false);
  check_rope(trial, trial.tile_rows(9), {3, 3, 80}, 80, true);
}

}  // namespace pptrain
