#include "slices.hpp"

#include <omp.h>

#include <algorithm>

#include "pptrain/base/first_failure.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

constexpr int64_t slice_values = 2 * mebibyte;
// Slices are written one at a time, so more threads would only wait and take memory.
constexpr int most_threads = 4;

}  // namespace

void Slice::read_bytes(const StoredMatrix& stored) {
  bytes.resize(rows * stored.row_bytes());
  stored.read(first * stored.row_bytes(), bytes);
}

void Slice::read_values(const StoredMatrix& stored) {
  read_bytes(stored);
  values.resize(rows * stored.columns);
  convert(bytes.data(), stored.type, values.data(), DType::f32, std::ssize(values));
}

void Slice::store_values_as(DType type) {
  bytes.resize(values.size() * size_of(type));
  convert(values.data(), DType::f32, bytes.data(), type, std::ssize(values));
}

void write_in_slices(File& file, int64_t rows, int64_t columns, const std::function<void(Slice&)>& make) {
  const int64_t step = std::max<int64_t>(1, std::min(slice_values / columns, divide_up(rows, most_threads)));
  FirstFailure failure;
  Slice slice;
#pragma omp parallel for ordered schedule(static, 1) private(slice) \
    num_threads(std::min(omp_get_max_threads(), most_threads))
  for (int64_t first = 0; first < rows; first += step) {
    slice.first = first;
    slice.rows = std::min(step, rows - first);
    failure.attempt([&] { make(slice); });
#pragma omp ordered
    failure.attempt([&] { file.write(slice.bytes); });
    file.start_sync();
  }
  failure.rethrow();
}

void write_as(File& file, const StoredMatrix& stored, DType type) {
  write_in_slices(file, stored.rows, stored.columns, [&](Slice& slice) {
    if (type == stored.type) return slice.read_bytes(stored);
    slice.read_values(stored);
    slice.store_values_as(type);
  });
}

}  // namespace pptrain
