#pragma once

#include "decoding.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {

/// A SequenceCache and the tokens of a pass, as a kernel sees them.
struct CachedTokens {
  CachedTokens(const DecodedRows& tokens, const SequenceCache& cache)
      : positions(tokens.positions),
        sequences(tokens.sequences),
        rows(cache.rows),
        capacity(static_cast<int>(cache.capacity)) {}

  /// Of a position in a token's sequence.
  PPTRAIN_DEVICE Place<Half> row_of(int token, int position) const {
    return rows[int64_t{sequences.data[token]} * capacity + position % capacity];
  }

  Rows<const int32_t> positions;
  Rows<const int32_t> sequences;
  Rows<Half> rows;
  int capacity;
};

}  // namespace pptrain::cuda
