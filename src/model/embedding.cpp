#include "pptrain/model/embedding.hpp"

#include <algorithm>

namespace pptrain {

Embedding::Embedding(WeightSource& source, const ModelSpec& spec)
    : scale_(spec.embedding_scale),
      stored_(source.stored(spec.tensors.at(tensor_names::embedding), spec)),
      table_(stored_.read_rows(0, stored_.rows)) {}

void Embedding::look_up(Backend& backend, std::span<const int32_t> tokens, const Tensor& output) {
  // A piece that stays in the host's cache crosses to the device while the next is gathered.
  const int64_t row_bytes = stored_.row_bytes();
  const int64_t piece_rows = divide_up(mebibyte, row_bytes);
  rows_.resize(piece_rows * row_bytes);
  for (int64_t first = 0; first < std::ssize(tokens); first += piece_rows) {
    const int64_t count = std::min(piece_rows, std::ssize(tokens) - first);
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(&table_[tokens[first + row] * row_bytes], row_bytes, &rows_[row * row_bytes]);
    backend.upload_scaled(rows_.data(), stored_.type, scale_, output.row_range(first, count));
  }
}

}  // namespace pptrain
