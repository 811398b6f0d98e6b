#pragma once

#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// Those of `tokens` whose rows in `table` were never trained. Two `end_tokens` may be alike without that, since a
/// terminator starts at the row of the model's end token.
std::vector<int32_t> untrained_among(std::span<const int32_t> tokens, const StoredMatrix& table,
                                     std::span<const int32_t> end_tokens);

}  // namespace pptrain
