#pragma once

#include <map>

#include "pptrain/runtime/conformance.hpp"

namespace pptrain {

struct Matrix {
  Matrix(int64_t row_count, int64_t column_count, const std::function<double(int64_t, int64_t)>& value_at = nullptr);

  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }

  int64_t rows;
  int64_t columns;
  std::vector<double> values;
};

/// Moves the conformance suite's matrices to the device and back, and records the comparisons.
class Trial {
 public:
  Trial(Backend& device, DType type, uint64_t seed) : backend(device), precision(type), key_{seed} {}

  /// `wanted` tokens, or the next count that the device takes.
  int64_t tokens(int64_t wanted) const { return round_up(wanted, traits_of(backend.kind()).row_multiple); }
  /// The same for operations that read an Epilogue.
  int64_t tile_rows(int64_t wanted) const { return backend.kind() == DeviceKind::cpu ? wanted : round_up(wanted, 16); }
  int32_t random_below(int64_t limit) { return static_cast<int32_t>(next_key().bits % limit); }
  /// Within `size` of 0, and exact in `type`.
  Matrix random(int64_t rows, int64_t columns, double size, DType type);
  Matrix random(int64_t rows, int64_t columns, double size = 1) { return random(rows, columns, size, precision); }

  /// Each row is followed by NaN that no operation may touch. The tensors last until the next `begin`.
  Tensor put(const Matrix& matrix, DType type);
  Tensor put(const Matrix& matrix) { return put(matrix, precision); }
  Tensor put(const std::vector<int32_t>& integers);
  /// Filled with NaN.
  Tensor blank(int64_t rows, int64_t columns, DType type);
  Tensor blank(int64_t rows, int64_t columns) { return blank(rows, columns, precision); }
  Matrix get(const Tensor& tensor);

  void begin(std::string name);
  /// Allows `roundings` times the rounding error of the tensor's type.
  void compare(std::string_view what, const Tensor& got, const Matrix& wanted, double roundings = 1);
  /// For an f32 result whose terms were rounded to the job's precision.
  void compare_in_precision(std::string_view what, const Tensor& got, const Matrix& wanted, double roundings);
  /// Each value's error is relative to its own size plus the tensor's root mean square.
  void compare_within(std::string_view what, const Tensor& got, const Matrix& wanted, double bound);
  void compare_exactly(std::string_view what, const Tensor& got, const Matrix& wanted) {
    compare(what, got, wanted, 0);
  }

  Backend& backend;
  DType precision;
  std::vector<Comparison> comparisons;

 private:
  RandomKey next_key() { return key_.with(draws_++); }
  std::vector<std::byte> download_with_margins(const Tensor& tensor);

  RandomKey key_;
  uint64_t draws_ = 0;
  std::string name_;
  std::vector<DeviceMemory> memory_;
};

Matrix transposed(const Matrix& matrix);
Matrix columns_of(const Matrix& matrix, int64_t first, int64_t count);
/// addend + scale * left x right
Matrix matmul_of(const Matrix& left, const Matrix& right, double scale, const Matrix& addend);

void check_matmuls(Trial& trial, Depth depth);
void check_inputs(Trial& trial, Depth depth);
void check_row_operations(Trial& trial, Depth depth);
void check_heads(Trial& trial, Depth depth);
void check_magnitudes(Trial& trial, Depth depth);
void check_attention(Trial& trial, Depth depth);
void check_delta_rule(Trial& trial, Depth depth);
void check_experts(Trial& trial, Depth depth);
void check_decoding(Trial& trial, Depth depth);
void check_loss_and_optimizer(Trial& trial, Depth depth);

}  // namespace pptrain
