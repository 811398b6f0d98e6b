// The two sides of 8-bit products. oneDNN takes one side unsigned, so an operand's codes are stored with 128 added.

#include <cstring>

#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

/// Sums and differences of the vectors that lie `from` and more apart.
template <int from>
void butterflies(Lanes* vectors, int count) {
#pragma GCC unroll 3
  for (int distance = from; distance < count; distance *= 2) {
#pragma GCC unroll 4
    for (int pair = 0; pair < count / 2; ++pair) {
      Lanes& low = vectors[2 * pair - (pair & (distance - 1))];
      Lanes& high = (&low)[distance];
      const Lanes sum = low + high;
      high = low - high;
      low = sum;
    }
  }
}

/// The Hadamard transform of each block of `size`, without its factor of 1 / sqrt(size).
void rotate_blocks(const float* values, float* rotated, int64_t count, int size) {
  for (int64_t first = 0; first < count; first += block_size) {
    Lanes own[block_size / lanes];  // NOLINT(modernize-avoid-c-arrays): a template would drop the type's attributes
#pragma GCC unroll 8
    for (int i = 0; i < block_size / lanes; ++i) {
      Lanes v = reinterpret_cast<const Lanes*>(values + first)[i];
      v = __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6) + v * Lanes{1, -1, 1, -1, 1, -1, 1, -1};
      v = __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5) + v * Lanes{1, 1, -1, -1, 1, 1, -1, -1};
      own[i] = __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3) + v * Lanes{1, 1, 1, 1, -1, -1, -1, -1};
    }
    butterflies<1>(own, block_size / lanes);
    std::memcpy(rotated + first, own, sizeof own);
  }
  for (int64_t first = 0; first < count; first += size)
    butterflies<block_size / lanes>(reinterpret_cast<Lanes*>(rotated + first), size / lanes);
}

/// A NaN must reach the loss, not vanish into a code.
float largest_magnitude(float* values, int64_t count) {
  const Row row(values, count);
  return row.abs().maxCoeff() + 0 * row.sum();
}

void round_to_codes(const float* __restrict values, int64_t count, float largest, float levels, float offset,
                    uint8_t* __restrict codes) {
  // Adding 1.5 x 2^23 leaves the nearest whole number in the low bits.
  const float shift = 0x1.8p23F + offset;
  const float factor = largest > 1e-30F ? levels / largest : 0;
  for (int64_t i = 0; i < count; ++i) codes[i] = std::bit_cast<uint32_t>(values[i] * factor + shift);
}

/// Calls `use(column of the result, first term, values, count)`. One thread gets all parts of a column.
template <class Use>
void for_each_rotated(const FrozenMatrix& matrix, Direction direction, const Use& use) {
  if (direction == Direction::forward) {
    return for_each_row(matrix.outputs(), [&](int64_t row) {
      float* weights = floats(matrix.inputs());
      expand_row(matrix, row, weights);
      rotate_blocks(weights, weights, matrix.inputs(), rotation_size(matrix.inputs()));
      use(row, 0, weights, matrix.inputs());
    });
  }
  const int size = rotation_size(matrix.outputs());
  for_each_row(matrix.inputs() / block_size, [&](int64_t block) {
    const int64_t stride = size + lanes;  // keeps the columns in different sets of the cache
    float* columns = floats(block_size * stride);
    for (int64_t first = 0; first < matrix.outputs(); first += size) {
      for (int64_t row = 0; row < size; row += lanes) expand_columns(matrix, first + row, block, columns + row, stride);
      for (int64_t column = 0; column < block_size; ++column) {
        float* weights = columns + column * stride;
        rotate_blocks(weights, weights, size, size);
        use(block * block_size + column, first, weights, size);
      }
    }
  });
}

}  // namespace

void encode_row(const Operand& operand, int64_t row) {
  if (operand.codes.empty()) return;
  const int64_t count = operand.values.columns;
  float* rotated = floats(count);
  rotate_blocks(operand.values.row<float>(row), rotated, count, rotation_size(count));
  const float largest = operand.largest.row<float>()[row] = largest_magnitude(rotated, count);
  round_to_codes(rotated, count, largest, operand_levels, operand_offset, operand.codes.row<uint8_t>(row));
}

void CpuBackend::encode(const Operand& operand) {
  if (!operand.codes.empty()) for_each_row(operand.values.rows, [&](int64_t row) { encode_row(operand, row); });
}

void CpuBackend::measure_rotated(const FrozenMatrix& matrix, Direction direction) {
  zero(matrix.largest_for(direction));
  auto* largest = matrix.largest_for(direction).row<float>();
  for_each_rotated(matrix, direction, [&](int64_t column, int64_t /*first*/, float* weights, int64_t count) {
    const float found = largest_magnitude(weights, count);
    if (std::isnan(found) || found > largest[column]) largest[column] = found;
  });
}

void CpuBackend::expand_rotated(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) {
  const float* largest = matrix.largest_for(direction).row<float>();
  const float levels = traits_of(kind()).weight_levels;
  for_each_rotated(matrix, direction, [&](int64_t column, int64_t first, const float* weights, int64_t count) {
    round_to_codes(weights, count, largest[column], levels, 0, codes.row<uint8_t>(column) + first);
  });
}

}  // namespace pptrain::cpu
