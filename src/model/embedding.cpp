#include "pptrain/model/embedding.hpp"

namespace pptrain {

Embedding::Embedding(WeightSource& source, const ModelSpec& spec)
    : scale_(spec.embedding_scale),
      stored_(source.stored(spec.tensors.at(tensor_names::embedding), spec)),
      table_(stored_.read_rows(0, stored_.rows)) {}

void Embedding::look_up(Backend& backend, std::span<const int32_t> tokens, const Tensor& output) {
  const int64_t row_bytes = output.columns * size_of(output.type);
  rows_.resize(output.bytes());
  std::vector<float> values(output.columns);
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    convert(&table_[tokens[row] * stored_.row_bytes()], stored_.type, values.data(), DType::f32, output.columns);
    for (float& value : values) value *= scale_;
    convert(values.data(), DType::f32, &rows_[row * row_bytes], output.type, output.columns);
  }
  backend.upload(rows_.data(), output);
}

}  // namespace pptrain
