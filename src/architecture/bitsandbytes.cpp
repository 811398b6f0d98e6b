#include "bitsandbytes.hpp"

#include <cstring>

#include "pptrain/backend/frozen_matmul.hpp"
#include "pptrain/backend/nf4.hpp"
#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

[[noreturn]] void refuse_quantized(const std::string& name, std::string_view problem) {
  refuse("the model's quantized {} {}. Use the original checkpoint; pptrain quantizes it", name, problem);
}

template <class T>
std::vector<T> values_of(const std::string& name, const StoredMatrix& bytes, int64_t count) {
  if (bytes.columns != count * static_cast<int64_t>(sizeof(T))) refuse_quantized(name, "has a part of the wrong size");
  std::vector<T> values(count);
  bytes.read(0, std::as_writable_bytes(std::span(values)));
  return values;
}

Json state_of(const std::string& name, const QuantizedParts& parts) {
  const StoredMatrix stored = parts(quantized_endings.back());
  const std::vector<char> text = values_of<char>(name, stored, stored.columns);
  try {
    return parse_json({text.data(), text.size()});
  } catch (const Json::exception& error) {
    refuse_quantized(name, "has a damaged state: " + reason_of(error));
  }
}

std::vector<float> read_scales(const std::string& name, const QuantizedParts& parts, int64_t count) {
  const Json state = state_of(name, parts);
  if (!state.contains("nested_offset")) return values_of<float>(name, parts(".absmax"), count);
  constexpr int64_t nested_block = 256;
  if (field(state, "nested_blocksize") != nested_block || !field(state, "nested_offset").is_number()) {
    refuse_quantized(name, "has an unknown kind of double quantization");
  }
  const float offset = state["nested_offset"];
  const auto codes = values_of<uint8_t>(name, parts(".absmax"), count);
  const auto levels = values_of<float>(name, parts(".nested_quant_map"), UINT8_MAX + 1);
  const auto ranges = values_of<float>(name, parts(".nested_absmax"), divide_up(count, nested_block));
  std::vector<float> scales(count);
  for (int64_t i = 0; i < count; ++i) scales[i] = levels[codes[i]] * ranges[i / nested_block] + offset;
  return scales;
}

}  // namespace

StoredMatrix quantized_codes(const std::string& name, const QuantizedParts& parts, int64_t rows, int64_t columns) {
  const Json state = state_of(name, parts);
  if (field(state, "blocksize") != block_size) refuse_quantized(name, "does not have blocks of 64");
  if (!std::ranges::equal(values_of<float>(name, parts(".quant_map"), nf4::level_count), nf4::Levels().values)) {
    refuse_quantized(name, "has other levels than NF4's");
  }
  const StoredMatrix bytes = parts("");
  if (field(state, "shape") != Json{rows, 2 * columns} || bytes.columns != rows * columns) {
    refuse_quantized(name, "has another shape than config.json says");
  }
  return {bytes.read, DType::u8, rows, columns};
}

StoredMatrix quantized_scales(const std::string& name, const QuantizedParts& parts, int64_t rows, int64_t columns) {
  const auto scales = std::make_shared<std::vector<float>>(read_scales(name, parts, rows * columns));
  const auto read = [scales](int64_t offset, std::span<std::byte> bytes) {
    std::memcpy(bytes.data(), std::as_bytes(std::span(*scales)).data() + offset, bytes.size());
  };
  return {read, DType::f32, rows, columns};
}

}  // namespace pptrain
