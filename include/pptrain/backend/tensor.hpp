#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace pptrain {

enum class DType : uint8_t { f32, bf16, f16, f64, i32, u8, i8 };

int64_t size_of(DType type);
std::string_view name_of(DType type);

/// Converts between f32, bf16 and f16 in host memory, rounding to nearest.
void convert(const void* source, DType source_type, void* destination, DType destination_type, int64_t count);

/// A row-major view of device memory. It owns nothing.
struct Tensor {
  std::byte* data = nullptr;
  DType type = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  ///< elements from one row to the next

  Tensor row_range(int64_t first, int64_t count) const;
  Tensor column_range(int64_t first, int64_t count) const;
  Tensor top(int64_t count) const { return row_range(0, count); }
  /// The start of the same memory as a dense matrix, which must fit into it.
  Tensor reshaped(int64_t new_rows, int64_t new_columns, DType new_type) const;
  Tensor reshaped(int64_t new_rows, int64_t new_columns) const { return reshaped(new_rows, new_columns, type); }

  int64_t count() const { return rows * columns; }
  int64_t bytes() const { return count() * size_of(type); }
  bool empty() const { return count() == 0; }
  bool dense() const { return rows <= 1 || stride == columns; }

  template <class T>
  T* row(int64_t index = 0) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }
};

}  // namespace pptrain
