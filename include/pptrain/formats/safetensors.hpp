#pragma once

#include <functional>
#include <map>
#include <vector>

#include "pptrain/core/files.hpp"
#include "pptrain/core/tensor.hpp"

namespace pptrain {

/// A matrix that is read on demand, while its source lives. A vector counts as one row.
struct StoredMatrix {
  std::function<void(int64_t offset, std::span<std::byte>)> read;
  DType type = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t row_bytes() const { return columns * size_of(type); }
  std::vector<std::byte> read_rows(int64_t first, int64_t count) const;
  std::vector<float> read_floats() const;
};

/// A file's free metadata.
using Notes = std::map<std::string, std::string>;

class SafetensorsReader {
 public:
  explicit SafetensorsReader(const fs::path& path);

  std::vector<std::string> names() const;
  const Notes& notes() const { return notes_; }
  /// Refuses a tensor that is missing, has another shape or is no float. `shape_source` is what promised the shape.
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns, std::string_view shape_source) const;
  /// As one row, whatever its type and shape.
  StoredMatrix bytes(const std::string& name, std::string_view promised_by = "index") const;

 private:
  struct Entry {
    std::string type;
    std::vector<int64_t> shape;
    int64_t begin;
    int64_t end;
  };

  File file_;
  std::map<std::string, Entry> entries_;
  Notes notes_;
};

struct MatrixShape {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
};

/// The start of a file whose f32 matrices follow in this order.
std::string safetensors_header(const std::vector<MatrixShape>& matrices, Notes notes = {});

}  // namespace pptrain
