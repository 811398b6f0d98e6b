#pragma once

// The operations that only generation needs. docs/answers.md has the design.

#include <cmath>

#include "pptrain/backend/operations.hpp"

namespace pptrain {

/// The tokens of one pass: first whole prompts, packed, and then the next token of each sequence that is cached.
/// The lists are [1, tokens] i32, and leave out the rows that only fill the pass up.
struct DecodedRows {
  Tensor positions;
  Tensor packed_positions;  ///< count a sequence's rows in this pass, and go on with 0 to the end of the pass
  Tensor sequences;         ///< each token's place in the caches
  Tensor lengths;           ///< of its sequence, with this pass
  Tensor last_rows;         ///< [1, the pass's sequences]
  int64_t prompt_rows = 0;

  int64_t count() const { return positions.columns; }
};

/// A row for each of the latest `capacity` tokens of some sequences. Position p lies at p % capacity in its sequence's
/// rows, which may hold anything before they are written.
struct SequenceCache {
  Tensor rows;
  int64_t capacity = 0;
};

/// The token of a row whose logits are not all finite.
inline constexpr int32_t no_token = -1;

struct DrawSettings {
  float temperature = 0;  ///< 0 takes the likeliest token, and of equals the first
  float top_p = 1;        ///< the likeliest tokens that together have this probability are kept, with their equals
};

/// One token from each row of logits: the kept one with the largest logit / temperature + gumbel_noise. So a small
/// change of the logits changes a token only at a near tie.
struct Draw {
  Tensor logits;  ///< may be wider than the vocabulary
  int vocabulary = 0;
  float cap = 0;  ///< as in attention
  DrawSettings settings;
  Tensor keys;    ///< [1, rows] i32
  Tensor tokens;  ///< [1, rows] i32
};

PPTRAIN_SHARED float gumbel_noise(uint32_t key, int token) {
  const auto bits = static_cast<uint32_t>(RandomKey{key}.with(token).bits >> 32U);
  // Floats are densest near 0, which is where the noise is largest and an unlikely token wins.
  return -logf(-log1pf(-fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F)));
}

/// The bits of the least weight, exp((logit - largest) / temperature), that top-p keeps. Weights order like their bits,
/// so this finds them one by one. `mass_from(bits)` sums the weights that are at least as large.
template <class MassFrom>
PPTRAIN_SHARED uint32_t least_kept_bits(float top_p, const MassFrom& mass_from) {
  constexpr uint32_t bits_of_one = 0x3f800000U;
  if (top_p >= 1) return 0;
  const float wanted = top_p * mass_from(0U);
  uint32_t bits = 0;
  for (uint32_t bit = 1U << 29U; bit > 0; bit /= 2) {
    if ((bits | bit) <= bits_of_one && mass_from(bits | bit) >= wanted) bits |= bit;
  }
  return bits;
}

class DecodingOperations {
 public:
  virtual ~DecodingOperations() = default;

  /// Whether `matmul` takes this matrix, and is faster for so many rows than dequantizing it for a GEMM.
  virtual bool reads_directly(const FrozenMatrix& matrix, int64_t rows) const = 0;
  /// input x matrix^T, from the weights as they are stored. It clears the rows of `result` past those of `input`.
  virtual void matmul(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result) = 0;

  /// Copies each token's row of `values` into the cache, unless a later token takes its place.
  virtual void store(const Tensor& values, const DecodedRows& rows, const SequenceCache& cache) = 0;
  /// For the tokens after the prompts. Each sees all that its sequence has in the cache of keys and values, so the
  /// cache's capacity is the window. It clears the output's rows past the last token, and writes no log-sum-exp.
  virtual void attend(const Attention& attention, const DecodedRows& rows, const SequenceCache& cache) = 0;

  virtual void draw(const Draw& draw) = 0;
};

}  // namespace pptrain
