#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "pptrain/backend/tensor.hpp"
#include "pptrain/base/files.hpp"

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

/// What a header says about one tensor.
struct TensorEntry {
  std::string name;
  std::string type;  ///< "BF16"
  std::vector<int64_t> shape;
  int64_t bytes = 0;

  std::optional<DType> float_type() const;
  /// Sets the bytes too.
  void set_type(DType wanted);
};

class SafetensorsReader {
 public:
  explicit SafetensorsReader(const fs::path& path);

  std::vector<std::string> names() const;
  const TensorEntry& entry(const std::string& name, std::string_view promised_by = "index") const;
  const Notes& notes() const { return notes_; }
  /// Refuses a tensor that is missing, has another shape or is no float. `shape_source` is what promised the shape.
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns, std::string_view shape_source) const;
  /// As one row, whatever its type and shape.
  StoredMatrix bytes(const std::string& name) const;

 private:
  File file_;
  std::map<std::string, std::pair<TensorEntry, int64_t>> entries_;  ///< with where each starts
  Notes notes_;
};

struct MatrixShape {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
};

/// The start of a file whose tensors follow in this order.
std::string safetensors_header(const std::vector<TensorEntry>& entries, Notes notes = {});

}  // namespace pptrain
