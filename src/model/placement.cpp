#include "pptrain/model/placement.hpp"

namespace pptrain {

SavedTensor LayerPlacement::take_for_each_slot(DType type, int64_t rows, int64_t columns) {
  std::vector<Tensor> by_slot(slots_);
  for (Tensor& buffer : by_slot) buffer = arena.take(Purpose::activations, type, rows, columns);
  return {by_slot};
}

SavedTensor LayerPlacement::always_save(DType type, int64_t rows, int64_t columns) {
  const int64_t before = arena.used();
  SavedTensor saved = take_for_each_slot(type, rows, columns);
  always_saved_bytes_ += arena.used() - before;
  return saved;
}

SavedTensor LayerPlacement::save(DType type, int64_t rows, int64_t columns) {
  if (policy == RecomputePolicy::keep) return take_for_each_slot(type, rows, columns);
  return {{shared_.activations.take(Purpose::activations, type, rows, columns)}};
}

int64_t LayerPlacement::scratch_bytes() const {
  int64_t most = 0;
  for (const Arena& scratch : block_scratches_) most = std::max(most, scratch.used());
  return most;
}

}  // namespace pptrain
