#include "trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "pptrain/base/activity.hpp"

namespace pptrain {
namespace {

constexpr int64_t margin = 16;
constexpr std::byte untouched{0xff};

Tensor with_margins(const Tensor& tensor) {
  return {tensor.data, tensor.type, tensor.rows, tensor.stride, tensor.stride};
}

void store_value(double value, DType type, std::byte* place) {
  const auto single = static_cast<float>(value);
  if (type == DType::f64) {
    std::memcpy(place, &value, sizeof value);
  } else if (type == DType::i32) {
    *reinterpret_cast<int32_t*>(place) = static_cast<int32_t>(value);
  } else {
    convert(&single, DType::f32, place, type, 1);
  }
}

double load_value(const std::byte* place, DType type) {
  if (type == DType::u8 || type == DType::i8) return static_cast<uint8_t>(*place);
  if (type == DType::f64) return *reinterpret_cast<const double*>(place);
  float single = 0;
  convert(place, type, &single, DType::f32, 1);
  return single;
}

/// The relative error of one rounding. For 32 bits and more, it allows for a sum of a few hundred values.
double rounding_error(DType type) {
  if (type == DType::f16) return 0x1p-11 + 4e-6;
  return type == DType::bf16 ? 0x1p-8 : 4e-6;
}

}  // namespace

Matrix::Matrix(int64_t row_count, int64_t column_count, const std::function<double(int64_t, int64_t)>& value_at)
    : rows(row_count), columns(column_count), values(rows * columns) {
  for (int64_t i = 0; value_at && i < rows * columns; ++i) values[i] = value_at(i / columns, i % columns);
}

Matrix transposed(const Matrix& matrix) {
  return {matrix.columns, matrix.rows, [&](int64_t row, int64_t column) { return matrix(column, row); }};
}

Matrix matmul_of(const Matrix& left, const Matrix& right, double scale, const Matrix& addend) {
  Matrix result = addend;
  for (int64_t row = 0; row < left.rows; ++row) {
    for (int64_t k = 0; k < left.columns; ++k) {
      for (int64_t column = 0; column < right.columns; ++column)
        result(row, column) += scale * left(row, k) * right(k, column);
    }
  }
  return result;
}

Matrix columns_of(const Matrix& matrix, int64_t first, int64_t count) {
  return {matrix.rows, count, [&](int64_t row, int64_t column) { return matrix(row, first + column); }};
}

Matrix Trial::random(int64_t rows, int64_t columns, double size, DType type) {
  return {rows, columns, [&](int64_t, int64_t) {
            alignas(double) std::array<std::byte, sizeof(double)> stored{};
            store_value(next_key().uniform() * size, type, stored.data());
            return load_value(stored.data(), type);
          }};
}

Tensor Trial::blank(int64_t rows, int64_t columns, DType type) {
  Tensor tensor{nullptr, type, rows, columns, round_up(columns, margin) + margin};
  const std::vector<std::byte> bytes(with_margins(tensor).bytes(), untouched);
  tensor.data = memory_.emplace_back(backend.allocate(std::ssize(bytes))).get();
  backend.upload(bytes.data(), with_margins(tensor));
  return tensor;
}

Tensor Trial::put(const Matrix& matrix, DType type) {
  const Tensor tensor = blank(matrix.rows, matrix.columns, type);
  std::vector<std::byte> bytes(with_margins(tensor).bytes(), untouched);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t column = 0; column < matrix.columns; ++column) {
      store_value(matrix(row, column), type, &bytes[(row * tensor.stride + column) * size_of(type)]);
    }
  }
  backend.upload(bytes.data(), with_margins(tensor));
  return tensor;
}

Tensor Trial::put(const std::vector<int32_t>& integers) {
  const Tensor tensor = blank(1, std::ssize(integers), DType::i32);
  backend.upload(integers.data(), tensor);
  return tensor;
}

std::vector<std::byte> Trial::download_with_margins(const Tensor& tensor) {
  std::vector<std::byte> bytes(with_margins(tensor).bytes());
  backend.download(with_margins(tensor), bytes.data());
  return bytes;
}

Matrix Trial::get(const Tensor& tensor) {
  const std::vector<std::byte> bytes = download_with_margins(tensor);
  const int64_t size = size_of(tensor.type);
  return {tensor.rows, tensor.columns, [&](int64_t row, int64_t column) {
            const std::span line = std::span(bytes).subspan(row * tensor.stride * size, tensor.stride * size);
            const bool overrun = column == 0 && std::ranges::any_of(line.subspan(tensor.columns * size),
                                                                    [](std::byte value) { return value != untouched; });
            return overrun ? NAN : load_value(&line[column * size], tensor.type);
          }};
}

void Trial::begin(std::string name) {
  note_progress("checking the operation " + name);
  name_ = std::move(name);
  memory_.clear();
}

void Trial::compare(std::string_view what, const Tensor& got, const Matrix& wanted, double roundings) {
  compare_within(what, got, wanted, roundings * rounding_error(got.type));
}

void Trial::compare_in_precision(std::string_view what, const Tensor& got, const Matrix& wanted, double roundings) {
  compare_within(what, got, wanted, roundings * rounding_error(precision));
}

void Trial::compare_within(std::string_view what, const Tensor& got, const Matrix& wanted, double bound) {
  const Matrix values = get(got);
  double squares = 0;
  for (const double value : wanted.values) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(wanted.values.size())) + 1e-30;
  double worst = 0;
  for (size_t i = 0; i < wanted.values.size(); ++i) {
    const double error = std::abs(values.values[i] - wanted.values[i]) / (std::abs(wanted.values[i]) + typical);
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  comparisons.push_back({fmt::format("{}: {}", name_, what), worst, bound});
}

std::vector<Comparison> check_conformance(Backend& backend, DType precision, Depth depth, uint64_t seed) {
  Trial trial(backend, precision, seed);
  for (const auto check :
       {check_matmuls, check_inputs, check_row_operations, check_heads, check_magnitudes, check_attention,
        check_delta_rule, check_experts, check_decoding, check_loss_and_optimizer}) {
    check(trial, depth);
  }
  return std::move(trial.comparisons);
}

}  // namespace pptrain
