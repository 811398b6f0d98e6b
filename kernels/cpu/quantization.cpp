#include <array>
#include <cstring>

#include "cpu_backend.hpp"
#include "pptrain/core/int8.hpp"
#include "pptrain/core/nf4.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

using Block = Eigen::Array<float, block_size, 1>;

/// Both levels of every byte, so that one look-up expands two weights.
constexpr auto level_pairs = [] {
  constexpr nf4::Levels levels;
  std::array<std::array<float, 2>, 256> pairs{};
  for (size_t byte = 0; byte < pairs.size(); ++byte) pairs[byte] = {levels.values[byte / 16], levels.values[byte % 16]};
  return pairs;
}();

/// A buffer of the calling thread.
float* floats(int64_t count) {
  thread_local std::vector<float> buffer;
  buffer.resize(count);
  return buffer.data();
}

uint8_t* codes_of(const FrozenMatrix& matrix, int64_t row, int64_t block) {
  return matrix.values.row<uint8_t>(row) + block * block_size / weights_per_byte(matrix.quantization);
}

float quantize_block(const float* weights, Quantization format, uint8_t* packed) {
  const Eigen::Map<const Block> block(weights);
  // A NaN must reach the loss, not vanish into a code.
  const float largest = std::isnan(block.sum()) ? NAN : block.abs().maxCoeff();
  const Block scaled = block * nf4::inverse_scale(largest);
  if (format == Quantization::int8) {
    for (int64_t i = 0; i < block_size; ++i) packed[i] = int8::nearest_code(scaled[i]);
    return largest;
  }
  std::array<uint32_t, block_size> codes;
  for (int64_t i = 0; i < block_size; ++i) codes[i] = nf4::nearest_code(scaled[i]);
  for (int64_t i = 0; i < block_size / 2; ++i) packed[i] = codes[2 * i] << 4U | codes[2 * i + 1];
  return largest;
}

void expand_block(const uint8_t* __restrict packed, Quantization format, float scale, float* __restrict weights) {
  if (format == Quantization::int8) {
    for (int64_t i = 0; i < block_size; ++i) weights[i] = int8::level_of(packed[i]) * scale;
    return;
  }
  for (int64_t i = 0; i < block_size / 2; ++i) {
    weights[2 * i] = level_pairs[packed[i]][0] * scale;
    weights[2 * i + 1] = level_pairs[packed[i]][1] * scale;
  }
}

}  // namespace

void CpuBackend::quantize(const Tensor& weights, const FrozenMatrix& matrix) {
  const int64_t blocks = matrix.scales.columns;
  for_each_row(weights.rows, [&](int64_t row) {
    float* values = floats(weights.columns + blocks);
    float* scales = values + weights.columns;
    convert(weights.row_range(row, 1).data, weights.type, values, DType::f32, weights.columns);
    for (int64_t block = 0; block < blocks; ++block) {
      scales[block] = quantize_block(values + block * block_size, matrix.quantization, codes_of(matrix, row, block));
    }
    convert(scales, DType::f32, matrix.scales.row_range(row, 1).data, matrix.scales.type, blocks);
  });
}

void CpuBackend::expand(const FrozenMatrix& matrix, const Tensor& weights) {
  const int64_t blocks = matrix.scales.columns;
  for_each_row(weights.rows, [&](int64_t row) {
    float* scales = floats(blocks);
    convert(matrix.scales.row_range(row, 1).data, matrix.scales.type, scales, DType::f32, blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      expand_block(codes_of(matrix, row, block), matrix.quantization, scales[block],
                   weights.row<float>(row) + block * block_size);
    }
  });
}

}  // namespace pptrain::cpu
