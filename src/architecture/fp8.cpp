#include "fp8.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "pptrain/architecture/stored_views.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

/// A sign, four bits of exponent with a bias of 7, and three of fraction. There is no infinity.
std::array<float, 256> e4m3_values() {
  std::array<float, 256> values{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8;
    const int fraction = exponent == 0 ? code : 8 + code % 8;
    values[code] = code == 127 ? NAN : std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - 10);
    values[code + 128] = -values[code];
  }
  return values;
}

[[noreturn]] void refuse_fp8(const TensorEntry& entry, std::string_view expected) {
  refuse("the model's {} is {} of [{}], but its FP8 format needs {}. Use the checkpoint in bf16", entry.name,
         entry.type, fmt::join(entry.shape, ", "), expected);
}

/// `shape` has a scale for each block.
std::vector<float> read_fp8_scales(ModelShards& shards, const std::string& name, const std::vector<int64_t>& shape) {
  const SafetensorsReader& shard = shards.shard_of(name);
  const TensorEntry& entry = shard.entry(name);
  if (!entry.float_type() || !has_sizes(entry, shape))
    refuse_fp8(entry, fmt::format("floats of [{}]", fmt::join(shape, ", ")));
  const DType type = *entry.float_type();
  return StoredMatrix{shard.bytes(name).read, type, 1, entry.bytes / size_of(type)}.read_floats();
}

}  // namespace

StoredMatrix dequantized_fp8(ModelShards& shards, const std::string& name, std::array<int64_t, 2> block) {
  const SafetensorsReader& shard = shards.shard_of(name);
  const TensorEntry& entry = shard.entry(name);
  const std::vector<int64_t>& shape = entry.shape;
  if (entry.type != "F8_E4M3" || shape.size() < 2 || shape.size() > 3 || entry.bytes == 0 || !holds_bytes(entry))
    refuse_fp8(entry, "a matrix of F8_E4M3");
  const int64_t matrices = shape.size() == 3 ? shape[0] : 1;
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  if (block[0] == 0) block = {rows, columns};
  const int64_t blocks_down = divide_up(rows, block[0]);
  const int64_t blocks_across = divide_up(columns, block[1]);
  const StoredMatrix codes{shard.bytes(name).read, DType::u8, matrices * rows, columns};
  const auto read_rows = [=, scales =
                                 read_fp8_scales(shards, fp8_scales_of(name), {matrices, blocks_down, blocks_across})](
                             int64_t first, int64_t count, std::span<std::byte> result) {
    static const std::array<float, 256> levels = e4m3_values();
    const std::vector<std::byte> stored = codes.read_rows(first, count);
    std::vector<float> values(columns);
    for (int64_t row = first; row < first + count; ++row) {
      const float* scale = &scales[(row / rows * blocks_down + row % rows / block[0]) * blocks_across];
      const std::byte* row_codes = &stored[(row - first) * columns];
      for (int64_t start = 0; start < columns; start += block[1], ++scale) {
        for (int64_t i = start; i < std::min(start + block[1], columns); ++i)
          values[i] = levels[static_cast<size_t>(row_codes[i])] * *scale;
      }
      std::memcpy(&result[(row - first) * columns * sizeof(float)], values.data(), columns * sizeof(float));
    }
  };
  return matrix_of_rows(DType::f32, codes.rows, columns, read_rows);
}

}  // namespace pptrain
