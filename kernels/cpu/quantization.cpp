#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <array>
#include <cstring>

#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "pptrain/backend/int8.hpp"
#include "pptrain/backend/mxfp4.hpp"
#include "pptrain/backend/nf4.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

using Block = Eigen::Array<float, block_size, 1>;

using Words = uint32_t __attribute__((vector_size(sizeof(Lanes))));

/// The NF4 level of the code in each word's low four bits.
Lanes nf4_levels(Words codes) {
  static constexpr nf4::Levels levels;
#ifdef __AVX2__
  const auto from = [&](int first) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(&levels.values[first]), reinterpret_cast<__m256i>(codes));
  };
  return _mm256_blendv_ps(from(0), from(lanes), reinterpret_cast<__m256>(codes << 28));
#else
  Lanes result{};
  for (int i = 0; i < lanes; ++i) result[i] = levels.values[codes[i] % nf4::level_count];
  return result;
#endif
}

/// The bit offset of each of the eight columns in a word of NF4 codes.
constexpr Words nf4_shifts{4, 0, 12, 8, 20, 16, 28, 24};

uint32_t word_at(const uint8_t* packed, int64_t index) {
  uint32_t word = 0;
  std::memcpy(&word, packed + index * sizeof word, sizeof word);
  return word;
}

uint8_t* codes_of(const FrozenMatrix& matrix, int64_t row, int64_t block) {
  return matrix.values.row<uint8_t>(row) + block * block_size / weights_per_element(matrix.quantization);
}

void store_nf4(const Block& scaled, uint8_t* packed) {
  std::array<uint32_t, block_size> codes;
  for (int64_t i = 0; i < block_size; ++i) codes[i] = nf4::nearest_code(scaled[i]);
  for (int64_t i = 0; i < block_size / 2; ++i) packed[i] = codes[2 * i] << 4U | codes[2 * i + 1];
}

float quantize_block(const float* weights, Quantization format, uint8_t* packed) {
  const Eigen::Map<const Block> block(weights);
  // A NaN must reach the loss, not vanish into a code.
  const float absmax = std::isnan(block.sum()) ? NAN : block.abs().maxCoeff();
  const Block scaled = block * nf4::inverse_scale(absmax);
  switch (format) {
    case Quantization::nf4:
      store_nf4(scaled, packed);
      break;
    case Quantization::int8:
      for (int64_t i = 0; i < block_size; ++i) packed[i] = int8::nearest_code(scaled[i]);
      break;
    case Quantization::mxfp4:
    case Quantization::none:
      broken_promise("a format that weights can be quantized to");
  }
  return absmax;
}

void dequantize_block(const uint8_t* __restrict packed, Quantization format, float scale, float* __restrict weights) {
  switch (format) {
    case Quantization::nf4:
      for (int word = 0; word < block_size / lanes; ++word)
        reinterpret_cast<Lanes*>(weights)[word] = nf4_levels((Words{} + word_at(packed, word)) >> nf4_shifts) * scale;
      break;
    case Quantization::int8:
      for (int64_t i = 0; i < block_size; ++i) weights[i] = int8::level_of(packed[i]) * scale;
      break;
    case Quantization::mxfp4:
    case Quantization::none:
      broken_promise("a format with one scale for a block");
  }
}

/// Writes one block's weights `stride` apart.
void dequantize_mxfp4(const FrozenMatrix& matrix, int64_t row, int64_t block, float* weights, int64_t stride) {
  const uint8_t* packed = codes_of(matrix, row, block);
  for (int64_t i = 0; i < block_size; ++i) {
    const int64_t scale = (block * block_size + i) / weights_per_scale(Quantization::mxfp4);
    weights[i * stride] =
        mxfp4::level_of(packed[i / 2] >> (i % 2 * 4) & 15U) * mxfp4::scale_of(matrix.scales.row<uint8_t>(row)[scale]);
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

void dequantize_row(const FrozenMatrix& matrix, int64_t row, float* weights) {
  if (matrix.quantization == Quantization::mxfp4) {
    for (int64_t block = 0; block < matrix.inputs() / block_size; ++block)
      dequantize_mxfp4(matrix, row, block, weights + block * block_size, 1);
    return;
  }
  const int64_t scale_bytes = size_of(matrix.scales.type);
  const std::byte* stored = matrix.scales.data + row * matrix.scales.stride * scale_bytes;
  std::array<float, 64> scales;
  for (int64_t first = 0; first < matrix.scales.columns; first += std::ssize(scales)) {
    const int64_t count = std::min(std::ssize(scales), matrix.scales.columns - first);
    convert(stored + first * scale_bytes, matrix.scales.type, scales.data(), DType::f32, count);
    for (int64_t i = 0; i < count; ++i)
      dequantize_block(codes_of(matrix, row, first + i), matrix.quantization, scales[i],
                       weights + (first + i) * block_size);
  }
}

void dequantize_columns(const FrozenMatrix& matrix, int64_t first_row, int64_t block, float* columns, int64_t stride) {
  if (matrix.quantization == Quantization::mxfp4) {
    for (int i = 0; i < lanes; ++i) dequantize_mxfp4(matrix, first_row + i, block, columns + i, stride);
    return;
  }
  const int64_t scale_bytes = size_of(matrix.scales.type);
  std::array<std::byte, sizeof(Lanes)> stored;
  std::array<const uint8_t*, lanes> rows;
  for (int i = 0; i < lanes; ++i) {
    rows[i] = codes_of(matrix, first_row + i, block);
    std::copy_n(matrix.scales.data + ((first_row + i) * matrix.scales.stride + block) * scale_bytes, scale_bytes,
                &stored[i * scale_bytes]);
  }
  Lanes scales;
  convert(stored.data(), matrix.scales.type, &scales, DType::f32, lanes);
  switch (matrix.quantization) {
    case Quantization::nf4:
      for (int word = 0; word < block_size / lanes; ++word) {
        Words codes;
        for (int i = 0; i < lanes; ++i) codes[i] = word_at(rows[i], word);
        for (int i = 0; i < lanes; ++i)
          *reinterpret_cast<Lanes*>(columns + (word * lanes + i) * stride) =
              nf4_levels(codes >> nf4_shifts[i]) * scales;
      }
      break;
    case Quantization::int8:
      for (int i = 0; i < lanes * block_size; ++i)
        columns[i / lanes * stride + i % lanes] = int8::level_of(rows[i % lanes][i / lanes]) * scales[i % lanes];
      break;
    case Quantization::mxfp4:
    case Quantization::none:
      broken_promise("a format with one scale for a block");
  }
}

void CpuBackend::dequantize(const FrozenMatrix& matrix, const Tensor& weights) {
  for_each_row(weights.rows, [&](int64_t row) { dequantize_row(matrix, row, weights.row<float>(row)); });
}

}  // namespace pptrain::cpu
