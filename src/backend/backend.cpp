#include "pptrain/backend/backend.hpp"

#include <algorithm>
#include <vector>

#include "pptrain/base/error.hpp"

namespace pptrain {

DeviceTraits traits_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return {1, 256 * mebibyte, 4096, 64 * mebibyte, 63};
  return {128, gibibyte, 4096, 128 * mebibyte, input_levels};
}

void check_matmul_shapes(const MatmulOperand& left, const MatmulOperand& right, const Tensor& result) {
  expect(left.columns() == right.rows() && left.rows() == result.rows && right.columns() == result.columns,
         "factors that fit their product");
}

void Backend::lora_backward(const Tensor& result_gradient, std::span<const LoraGradients> deltas, float scale) {
  for (const auto& [delta, low, factor] : deltas) {
    const Tensor incoming = result_gradient.column_range(delta.first_column, factor.rows);
    matmul(transpose(incoming), delta.low, scale, factor, Write::add);
    matmul(incoming, delta.factor, scale, low, Write::replace);
  }
}

std::vector<float> download_floats(Backend& backend, const Tensor& source) {
  std::vector<std::byte> bytes(source.bytes());
  backend.download(source, bytes.data());
  std::vector<float> values(source.count());
  convert(bytes.data(), source.type, values.data(), DType::f32, source.count());
  return values;
}

void upload_as(Backend& backend, const void* source, DType source_type, const Tensor& destination) {
  if (source_type == destination.type) return backend.upload(source, destination);
  std::vector<std::byte> converted(destination.bytes());
  convert(source, source_type, converted.data(), destination.type, destination.count());
  backend.upload(converted.data(), destination);
}

}  // namespace pptrain
