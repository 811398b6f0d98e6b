#pragma once

// Counter-based randomness: a value depends on its key alone, never on the rank or the order of work.

#include <cmath>
#include <string_view>

#include "pptrain/base/numbers.hpp"

namespace pptrain {

/// The output function of SplitMix64.
PPTRAIN_SHARED uint64_t scramble(uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebULL;
  return value ^ (value >> 31U);
}

struct RandomKey {
  uint64_t bits = 0;

  PPTRAIN_SHARED RandomKey with(uint64_t counter) const {
    return {scramble(bits + (counter + 1) * 0x9e3779b97f4a7c15ULL)};
  }
  RandomKey with(std::string_view name) const {
    RandomKey key = *this;
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }
  /// In [-1, 1).
  float uniform() const { return static_cast<float>(bits >> 40U) * 0x1p-23F - 1.0F; }
};

inline RandomKey random_key(uint64_t seed, std::string_view use) { return RandomKey{}.with(seed).with(use); }

/// Which values of one tensor's input are dropped. One draw serves `group` neighbouring columns.
struct DropoutMask {
  static constexpr int group = 4;

  RandomKey tensor;
  float probability = 0;

  PPTRAIN_SHARED uint64_t draw(uint32_t token_key, uint32_t column_group) const {
    return tensor.with(uint64_t{token_key} << 32U | column_group).bits;
  }
  PPTRAIN_SHARED bool keeps(uint64_t drawn, int member) const {
    return (static_cast<uint32_t>(drawn >> (16 * member)) & 0xffffU) >=
           static_cast<uint32_t>(ceilf(probability * 65536));
  }
};

}  // namespace pptrain
