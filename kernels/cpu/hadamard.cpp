// Quantizes the inputs and the weights of int8 matmuls: the Hadamard transform, the absmax, and the rounding.

#include <bit>

#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

/// The Hadamard transform across `count` vectors that lie `stride` apart, each first passed through `prepare`.
template <int count, class Prepare>
[[gnu::always_inline]] inline void butterflies(const Lanes* from, Lanes* to, int64_t stride, const Prepare& prepare) {
  Lanes own[count];  // NOLINT(modernize-avoid-c-arrays): a template would drop the type's attributes
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) own[i] = prepare(from[i * stride]);
#pragma GCC unroll 3
  for (int distance = 1; distance < count; distance *= 2) {
#pragma GCC unroll 4
    for (int pair = 0; pair < count / 2; ++pair) {
      const int low = 2 * pair - (pair & (distance - 1));
      const Lanes sum = own[low] + own[low + distance];
      own[low + distance] = own[low] - own[low + distance];
      own[low] = sum;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) to[i * stride] = own[i];
}

/// The Hadamard transform of each block of `size`, without its factor of 1 / sqrt(size).
void hadamard_blocks(const float* values, float* transformed, int64_t count, int size) {
  constexpr int vectors = block_size / lanes;
  static_assert(largest_hadamard == 4 * block_size);
  const auto within_vector = [](Lanes v) {
    v = __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6) + v * Lanes{1, -1, 1, -1, 1, -1, 1, -1};
    v = __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5) + v * Lanes{1, 1, -1, -1, 1, 1, -1, -1};
    return __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3) + v * Lanes{1, 1, 1, 1, -1, -1, -1, -1};
  };
  const auto identity = [](Lanes v) { return v; };
  for (int64_t first = 0; first < count; first += size) {
    const auto* from = reinterpret_cast<const Lanes*>(values + first);
    auto* to = reinterpret_cast<Lanes*>(transformed + first);
    for (int64_t i = 0; i < size / lanes; i += vectors) butterflies<vectors>(from + i, to + i, 1, within_vector);
    for (int i = 0; i < vectors && size > block_size; ++i) {
      size == largest_hadamard ? butterflies<4>(to + i, to + i, vectors, identity)
                               : butterflies<2>(to + i, to + i, vectors, identity);
    }
  }
}

/// A NaN must reach the loss, not vanish into a code.
float absmax_of(float* values, int64_t count) {
  const Row row(values, count);
  return row.abs().maxCoeff() + 0 * row.sum();
}

void round_to_codes(const float* __restrict values, int64_t count, float absmax, float levels, float offset,
                    uint8_t* __restrict codes) {
  // Adding 1.5 x 2^23 leaves the nearest whole number in the low bits.
  const float shift = 0x1.8p23F + offset;
  const float factor = absmax > 1e-30F ? levels / absmax : 0;
  for (int64_t i = 0; i < count; ++i) codes[i] = std::bit_cast<uint32_t>(values[i] * factor + shift);
}

/// Calls `use(result column, offset in the summed dimension, values, count)`. One thread gets all parts of a column.
template <class Use>
void for_each_hadamard_block(const FrozenMatrix& matrix, Direction direction, const Use& use) {
  if (direction == Direction::forward) {
    return for_each_row(matrix.outputs(), [&](int64_t row) {
      float* weights = floats(matrix.inputs());
      dequantize_row(matrix, row, weights);
      hadamard_blocks(weights, weights, matrix.inputs(), hadamard_size(matrix.inputs()));
      use(row, 0, weights, matrix.inputs());
    });
  }
  const int size = hadamard_size(matrix.outputs());
  for_each_row(matrix.inputs() / block_size, [&](int64_t block) {
    const int64_t stride = size + lanes;  // keeps the columns in different sets of the cache
    float* columns = floats(block_size * stride);
    for (int64_t first = 0; first < matrix.outputs(); first += size) {
      for (int64_t row = 0; row < size; row += lanes)
        dequantize_columns(matrix, first + row, block, columns + row, stride);
      for (int64_t column = 0; column < block_size; ++column) {
        float* weights = columns + column * stride;
        hadamard_blocks(weights, weights, size, size);
        use(block * block_size + column, first, weights, size);
      }
    }
  });
}

}  // namespace

void CpuBackend::prepare_input(const MatmulInput& input, const InputPreparation& preparation) {
  const int64_t count = input.values.columns;
  for_each_row(preparation.codes.rows, [&](int64_t row) {
    float* transformed = floats(count);
    hadamard_blocks(input.values.row<float>(row), transformed, count, hadamard_size(count));
    const float absmax = input.absmax.row<float>()[row] = absmax_of(transformed, count);
    round_to_codes(transformed, count, absmax, input_levels, input_offset, preparation.codes.row<uint8_t>(row));
  });
  run_thin_matmuls(input.values, preparation);
}

void CpuBackend::measure_int8_absmax(const FrozenMatrix& matrix, Direction direction) {
  zero(matrix.absmax_for(direction));
  auto* absmax = matrix.absmax_for(direction).row<float>();
  for_each_hadamard_block(matrix, direction, [&](int64_t column, int64_t /*first*/, float* weights, int64_t count) {
    const float found = absmax_of(weights, count);
    if (std::isnan(found) || found > absmax[column]) absmax[column] = found;
  });
}

void CpuBackend::requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) {
  const float* absmax = matrix.absmax_for(direction).row<float>();
  const float levels = traits_of(kind()).weight_levels;
  for_each_hadamard_block(matrix, direction, [&](int64_t column, int64_t first, const float* weights, int64_t count) {
    round_to_codes(weights, count, absmax[column], levels, 0, codes.row<uint8_t>(column) + first);
  });
}

}  // namespace pptrain::cpu
