#include "pptrain/core/nf4.hpp"

#include <array>
#include <cstring>

#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

using Block = Eigen::Array<float, nf4::block_size, 1>;
constexpr int block_bytes = nf4::block_size / 2;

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

float quantize_block(const float* weights, uint8_t* packed) {
  const Eigen::Map<const Block> block(weights);
  // A NaN must reach the loss, not vanish into a code.
  const float largest = std::isnan(block.sum()) ? NAN : block.abs().maxCoeff();
  const float inverse = nf4::inverse_scale(largest);
  std::array<uint32_t, nf4::block_size> codes;
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = nf4::nearest_code(weights[i] * inverse);
  for (size_t i = 0; i < block_bytes; ++i) packed[i] = codes[2 * i] << 4U | codes[2 * i + 1];
  return largest;
}

}  // namespace

void CpuBackend::quantize(const Tensor& weights, const FrozenMatrix& matrix) {
  const int64_t blocks = matrix.scales.columns;
  for_each_row(weights.rows, [&](int64_t row) {
    float* values = floats(weights.columns + blocks);
    float* scales = values + weights.columns;
    convert(weights.row_range(row, 1).data, weights.type, values, DType::f32, weights.columns);
    for (int64_t block = 0; block < blocks; ++block) {
      scales[block] =
          quantize_block(values + block * nf4::block_size, matrix.values.row<uint8_t>(row) + block * block_bytes);
    }
    convert(scales, DType::f32, matrix.scales.row_range(row, 1).data, matrix.scales.type, blocks);
  });
}

void CpuBackend::expand(const FrozenMatrix& matrix, const Tensor& weights) {
  const int64_t blocks = matrix.scales.columns;
  for_each_row(weights.rows, [&](int64_t row) {
    float* scales = floats(blocks);
    convert(matrix.scales.row_range(row, 1).data, matrix.scales.type, scales, DType::f32, blocks);
    const uint8_t* packed = matrix.values.row<uint8_t>(row);
    for (int64_t block = 0; block < blocks; ++block) {
      Block levels;
      for (int64_t i = 0; i < block_bytes; ++i) {
        std::memcpy(&levels[2 * i], level_pairs[*packed++].data(), 2 * sizeof(float));
      }
      Eigen::Map<Block>(weights.row<float>(row) + block * nf4::block_size) = levels * scales[block];
    }
  });
}

}  // namespace pptrain::cpu
