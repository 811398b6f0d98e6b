#include "pptrain/model/placement.hpp"

namespace pptrain {

SavedTensor LayerPlacement::save(DType type, int64_t rows, int64_t columns) {
  if (policy == RecomputePolicy::keep) {
    std::vector<Tensor> by_slot(slots_);
    for (Tensor& buffer : by_slot) buffer = arena.take(Purpose::activations, type, rows, columns);
    return {by_slot};
  }
  return {{shared_.activations.take(Purpose::activations, type, rows, columns)}};
}

int64_t LayerPlacement::scratch_bytes() const {
  int64_t most = 0;
  for (const Arena& scratch : block_scratches_) most = std::max(most, scratch.used());
  return most;
}

}  // namespace pptrain
