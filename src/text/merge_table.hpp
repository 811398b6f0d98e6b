#pragma once

#include <bit>
#include <vector>

#include "pptrain/base/random.hpp"

namespace pptrain {

/// The merges by the pair of tokens that they join. It is flat, since a look-up that misses the processor's cache
/// once, and not three times, is most of BPE's speed.
class MergeTable {
 public:
  struct Merge {
    uint64_t pair = no_pair;
    int32_t rank = 0;
    int32_t result = 0;
  };

  explicit MergeTable(size_t most_merges) : slots_(std::bit_ceil(2 * most_merges + 1)) {}

  void add(const Merge& merge) { slots_[place_of(merge.pair)] = merge; }
  const Merge* find(uint64_t pair) const {
    const Merge& slot = slots_[place_of(pair)];
    return slot.pair == no_pair ? nullptr : &slot;
  }

 private:
  static constexpr uint64_t no_pair = UINT64_MAX;

  size_t place_of(uint64_t pair) const {
    const size_t mask = slots_.size() - 1;
    size_t place = scramble(pair) & mask;
    while (slots_[place].pair != pair && slots_[place].pair != no_pair) place = (place + 1) & mask;
    return place;
  }

  std::vector<Merge> slots_;
};

}  // namespace pptrain
