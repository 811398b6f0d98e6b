#pragma once

#include "pptrain/backend/decoding.hpp"

namespace pptrain::cpu {

/// Up to here, `multiply_few_rows` beats dequantizing the whole matrix for oneDNN.
inline constexpr int64_t most_few_rows = 128;
/// input x matrix^T, for any format. A row's result does not depend on the other rows.
void multiply_few_rows(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result);

/// Where a position of a token's sequence lies.
inline int64_t cache_row(const SequenceCache& cache, const DecodedRows& rows, int64_t token, int64_t position) {
  return rows.sequences.row<int32_t>()[token] * cache.capacity + position % cache.capacity;
}

class CpuDecoding final : public DecodingOperations {
 public:
  bool reads_directly(const FrozenMatrix& /*matrix*/, int64_t rows) const override { return rows <= most_few_rows; }
  void matmul(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result) override;
  void store(const Tensor& values, const DecodedRows& rows, const SequenceCache& cache) override;
  void attend(const Attention& attention, const DecodedRows& rows, const SequenceCache& cache) override;
  void draw(const Draw& draw) override;
};

}  // namespace pptrain::cpu
