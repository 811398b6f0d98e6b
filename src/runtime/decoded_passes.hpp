#pragma once

#include "pptrain/backend/decoding.hpp"
#include "trial.hpp"

namespace pptrain {

/// One pass of generation over tokens of a packed batch.
struct DecodedPass {
  std::vector<int64_t> tokens;  ///< each row's place in that batch
  DecodedRows rows;

  Matrix pick(const Matrix& all) const {
    return {std::ssize(tokens), all.columns, [&](int64_t row, int64_t column) { return all(tokens[row], column); }};
  }
};

/// Passes that cover sequences of these lengths. All but the last few tokens of each are its prompt, every other prompt
/// joins a pass late, and the sequences take the cache's places from the last one down.
std::vector<DecodedPass> decoded_passes(Trial& trial, const std::vector<int32_t>& lengths);

}  // namespace pptrain
