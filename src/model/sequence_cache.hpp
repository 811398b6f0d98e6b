#pragma once

#include "pptrain/backend/decoding.hpp"
#include "pptrain/model/placement.hpp"

namespace pptrain {

/// For the latest `window` tokens of each sequence. It is empty unless the stage generates.
inline SequenceCache take_cache(const Placement& place, int64_t window, int64_t width) {
  const int64_t capacity = std::min(window, place.cache.tokens);
  return {place.arena.take(Purpose::activations, place.precision, place.cache.sequences * capacity, width), capacity};
}

}  // namespace pptrain
