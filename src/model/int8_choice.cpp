#include "pptrain/model/int8_choice.hpp"

#include <cmath>
#include <numeric>

namespace pptrain {

RowSample::RowSample(Backend& backend, const Tensor& result) : columns_(result.columns) {
  constexpr int64_t runs = 8;
  constexpr int64_t run_rows = 16;
  const int64_t step = std::max(run_rows, divide_up(result.rows, runs));
  for (int64_t first = 0; first < result.rows; first += step) {
    const Tensor run = result.row_range(first, std::min(run_rows, result.rows - first));
    std::ranges::copy(download_floats(backend, run), std::back_inserter(values_));
  }
}

RowSample::RowSample(Backend& backend, const Tensor& result, std::span<const int32_t> listed)
    : columns_(result.columns) {
  const size_t count = std::min<size_t>(listed.size(), 256);
  for (size_t i = 0; i < count; ++i)
    std::ranges::copy(download_floats(backend, result.row_range(listed[i * listed.size() / count], 1)),
                      std::back_inserter(values_));
}

void RowSample::center(int64_t count) {
  for (auto row = values_.begin(); row != values_.end(); row += columns_) {
    const auto mean = static_cast<float>(std::reduce(row, row + count, 0.0) / static_cast<double>(count));
    std::for_each(row, row + count, [&](float& value) { value -= mean; });
  }
}

double RowSample::error_against(const RowSample& exact, int64_t first_column, int64_t count) const {
  double sum = 0;
  double rows = 0;
  for (int64_t first = first_column; first < std::ssize(values_); first += columns_) {
    double error = 0;
    double size = 0;
    for (int64_t i = first; i < first + count; ++i) {
      const double wanted = exact.values_[i];
      error += (values_[i] - wanted) * (values_[i] - wanted);
      size += wanted * wanted;
    }
    if (!std::isnormal(size)) continue;  // a token that gets no gradient, or one that overflows
    sum += error / size;
    ++rows;
  }
  return rows > 0 ? std::sqrt(sum / rows) : 0;
}

}  // namespace pptrain
