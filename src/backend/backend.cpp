#include "pptrain/backend/backend.hpp"

#include <algorithm>
#include <vector>

#include "pptrain/base/error.hpp"

namespace pptrain {

DeviceTraits traits_of(DeviceKind kind) {
  if (kind == DeviceKind::cpu) {
    return {.row_multiple = 1,
            .reserved_bytes = 256 * mebibyte,
            .micro_batch_tokens = 4096,
            .dequantized_bytes = 64 * mebibyte,
            .weight_levels = 63};
  }
  return {.row_multiple = 128,
          .reserved_bytes = gibibyte,
          .micro_batch_tokens = 4096,
          .dequantized_bytes = 128 * mebibyte,
          .weight_levels = input_levels};
}

void check_matmul_shapes(const MatmulOperand& left, const MatmulOperand& right, const Tensor& result) {
  expect(left.columns() == right.rows() && left.rows() == result.rows && right.columns() == result.columns,
         "a matmul's inputs to fit its result");
}

void Backend::upload_scaled(const void* source, DType source_type, float scale, const Tensor& destination) {
  std::vector<float> values(destination.count());
  convert(source, source_type, values.data(), DType::f32, destination.count());
  for (float& value : values) value *= scale;
  upload_as(*this, values.data(), DType::f32, destination);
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
