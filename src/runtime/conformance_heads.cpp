#include <fmt/format.h>

#include "row_references.hpp"

namespace pptrain {
namespace {

struct HeadsCase {
  HeadShape heads;
  int64_t rotary_width;
  bool interleaved = false;
  int normalized_heads = 0;
  bool centered = false;
  bool values_from_keys = false;
  float query_beta = 0;
};

Matrix reshaped(const Matrix& matrix, int64_t columns) {
  return {std::ssize(matrix.values) / columns, columns,
          [&](int64_t row, int64_t column) { return matrix.values[row * columns + column]; }};
}

Matrix at_positions(const HeadsCase& shape, const Matrix& qkv, const Matrix& table,
                    const std::vector<int32_t>& positions, double sign) {
  const HeadShape& heads = shape.heads;
  const int64_t pairs = shape.rotary_width / 2;
  const int64_t apart = shape.interleaved ? 1 : pairs;
  return {qkv.rows, qkv.columns, [&](int64_t row, int64_t column) {
            const double factor = column < heads.query_width()
                                      ? 1 + shape.query_beta * std::log(1 + std::floor(positions[row] / 3.0))
                                      : 1;
            const int64_t within = column % heads.size;
            if (column >= heads.query_width() + heads.key_width() || within >= shape.rotary_width)
              return factor * qkv(row, column);
            const int64_t pair = shape.interleaved ? within / 2 : within % pairs;
            const double partner = within / apart % 2 == 0 ? -qkv(row, column + apart) : qkv(row, column - apart);
            return factor * (qkv(row, column) * table(positions[row], pair) +
                             sign * partner * table(positions[row], pairs + pair));
          }};
}

void check_transform(Trial& trial, int64_t rows, const HeadsCase& shape, bool thin) {
  const HeadShape& heads = shape.heads;
  trial.begin(fmt::format("RoPE and norms on {} + {} heads of {} over {} tokens, {} under a norm, {} columns rotated",
                          heads.query_heads, heads.key_heads, heads.size, rows, shape.normalized_heads,
                          shape.rotary_width));
  const int64_t width = heads.qkv_width();
  const int64_t projected = width - (shape.values_from_keys ? heads.key_width() : 0);
  const Matrix table = trial.random(11, shape.rotary_width, 1, DType::f32);
  const Matrix weights = trial.random(shape.normalized_heads, heads.size, 2, DType::f32);
  std::vector<int32_t> positions(rows);
  for (int32_t& position : positions) position = trial.random_below(table.rows);
  const bool has_norm = shape.normalized_heads > 0;
  const HeadTransform transform{
      heads,
      shape.values_from_keys,
      {has_norm ? trial.put(weights, DType::f32) : Tensor{}, NormReference::epsilon, shape.centered},
      {trial.put(positions), trial.put(table, DType::f32), shape.interleaved},
      shape.query_beta,
      3,
      trial.put(positions)};

  const RandomEpilogue qkv(trial, rows, projected, thin ? forward_epilogue(projected) : awkward_epilogue(projected));
  // A pass of its own starts from the rounded result, so the reference does too.
  if (!thin) trial.backend.apply_epilogue(qkv.epilogue);
  const Tensor& input = qkv.epilogue.values;
  const Matrix result = thin ? qkv.result : trial.get(input);
  const Matrix all_heads{rows, width, [&](int64_t row, int64_t column) {
                           return result(row, column - (column < projected ? 0 : heads.key_width()));
                         }};
  const NormReference norm(reshaped(all_heads, heads.size), weights, shape.centered, width / heads.size);
  const Tensor output = has_norm ? trial.blank(rows, width) : input;
  trial.backend.transform_heads(thin ? qkv.epilogue : Epilogue{input}, transform, output);
  trial.compare("forward", output, at_positions(shape, reshaped(norm.forward(), width), table, positions, 1));

  const Matrix incoming = trial.random(rows, width);
  const Matrix of_heads =
      reshaped(norm.backward(reshaped(at_positions(shape, incoming, table, positions, -1), heads.size)), width);
  const MatmulInput gradient =
      shape.values_from_keys ? MatmulInput{trial.put(incoming)} : int8_gradient(trial, trial.put(incoming), input);
  trial.backend.transform_heads_backward(input, transform, gradient);
  trial.compare("backward", gradient.values,
                {rows, width, [&](int64_t row, int64_t column) {
                   if (column >= projected)
                     return trial.backend.kind() == DeviceKind::cpu ? of_heads(row, column) : incoming(row, column);
                   const bool has_value = shape.values_from_keys && column >= heads.query_width();
                   return of_heads(row, column) + (has_value ? of_heads(row, column + heads.key_width()) : 0);
                 }});
  if (!gradient.dots.empty())
    trial.compare("dots", gradient.dots, row_dots(has_norm ? trial.get(gradient.values) : incoming, trial.get(input)),
                  4);
  check_measured(trial, "backward", gradient);
}

}  // namespace

void check_heads(Trial& trial, Depth depth) {
  const bool strips = folds(trial, strip_width) || trial.precision == DType::f32;
  check_transform(trial, trial.tile_rows(5), {{2, 1, 64}, 64}, strips);
  check_transform(trial, trial.tile_rows(3), {{3, 1, 64}, 64, false, 4}, false);
  if (depth == Depth::quick) return;
  check_transform(trial, trial.tile_rows(131), {{4, 1, 128}, 128}, strips);
  check_transform(trial, trial.tile_rows(19), {{3, 1, 64}, 64}, false);
  check_transform(trial, trial.tile_rows(77), {{6, 2, 128}, 96, false, 0, false, false, 0.5F}, false);
  check_transform(trial, trial.tile_rows(9), {{3, 3, 80}, 80, true, 6, true}, false);
  check_transform(trial, trial.tile_rows(9), {{2, 1, 512}, 512, false, 4, false, true}, false);
}

}  // namespace pptrain
