#include "pptrain/model/placement.hpp"

namespace pptrain {

SavedTensor LayerPlacement::save(Recomputation effort, DType type, int64_t rows, int64_t columns) {
  const bool is_cheap = effort == Recomputation::cheap;
  if (policy == RecomputePolicy::keep || (policy == RecomputePolicy::cheap && !is_cheap)) {
    std::vector<Tensor> by_slot(slots_);
    for (Tensor& buffer : by_slot) buffer = arena.take(Purpose::activations, type, rows, columns);
    return {by_slot};
  }
  return {{(is_cheap ? shared_.cheap : shared_.costly).take(Purpose::activations, type, rows, columns)}};
}

int64_t LayerPlacement::scratch_bytes() const {
  int64_t most = 0;
  for (const Arena& scratch : block_scratches_) most = std::max(most, scratch.used());
  return most;
}

}  // namespace pptrain
