#pragma once

#include <vector>

#include "pptrain/core/backend.hpp"

namespace pptrain {

/// What a layer holds between its forward and its backward pass.
enum class Retention : uint8_t {
  keep,       ///< every activation
  recompute,  ///< only its input
};

/// Consecutive decoder layers that one stage runs without a transfer.
struct LayerRange {
  int stage = 0;
  int first = 0;
  int count = 0;
};

/// Where everything runs. It changes speed and memory, and results only by rounding.
struct Layout {
  DeviceKind device = DeviceKind::cpu;
  int stages = 1;
  int replicas = 1;
  std::vector<LayerRange> ranges;    ///< in the model's order; a stage runs all that name it
  std::vector<Retention> retention;  ///< one for each layer
  int64_t micro_batch_tokens = 0;    ///< what a micro-batch is filled to
  int64_t token_capacity = 0;        ///< what it can hold, which is at least the longest example
  int64_t token_multiple = 1;        ///< what it is rounded up to, so that all shapes are known at start-up
  int64_t loss_chunk_tokens = 0;     ///< targets whose logits exist at one time

  int stage_of(int rank) const { return rank % stages; }
  int replica_of(int rank) const { return rank / stages; }
  int rank_of(int replica, int stage) const { return replica * stages + stage; }
  int stage_of_layer(int layer) const {
    auto range = ranges.begin();
    while (layer >= range->first + range->count) ++range;
    return range->stage;
  }
};

}  // namespace pptrain
