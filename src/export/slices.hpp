#pragma once

#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// Some rows of a matrix on their way to a file. A thread uses one again and again, so that its buffers are reused.
struct Slice {
  int64_t first = 0;
  int64_t rows = 0;
  std::vector<std::byte> bytes;  ///< what is written
  std::vector<float> values;

  void read_bytes(const StoredMatrix& stored);
  void read_values(const StoredMatrix& stored);
  void store_values_as(DType type);
};

/// Appends a matrix to `file`. Several threads call `make` at once, while another one writes.
void write_in_slices(File& file, int64_t rows, int64_t columns, const std::function<void(Slice&)>& make);
void write_as(File& file, const StoredMatrix& stored, DType type);

}  // namespace pptrain
