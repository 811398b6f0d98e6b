#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// What a layer holds between its forward and its backward pass, from the fastest to the most frugal.
enum class RecomputePolicy : uint8_t {
  keep,       ///< the results of matmuls and attention
  recompute,  ///< only its input
  offload,    ///< only its input, in host memory. Never a range's first layer, whose input stays in its receive buffer.
};

/// Consecutive decoder layers that one stage runs without a transfer.
struct LayerRange {
  int stage = 0;
  int first = 0;
  int count = 0;
};

/// The ways to save memory that hold for a whole stage.
struct MemoryOptions {
  bool optimizer_on_host = false;
  int64_t dequantized_bytes = 0;  ///< scratch for a slice of dequantized weights
  int64_t mlp_tokens = 0;         ///< the MLP's slice; below the token capacity only if every layer is recomputed
};

/// What each layer can hold for generation.
struct CacheSize {
  int64_t sequences = 0;
  int64_t tokens = 0;  ///< of each
};

/// Where everything runs. It changes speed and memory, and results only by rounding, which is coarse in int8.
struct Layout {
  DeviceKind device = DeviceKind::cpu;
  int stages = 1;
  int replicas = 1;
  int chunks = 1;                             ///< ranges of each stage
  DType precision = DType::f32;               ///< of activations and unquantized weights
  bool int8_matmul = false;                   ///< whether the buffers for int8 matmuls exist
  bool int8_head = false;                     ///< and the head's int8 codes
  int64_t attention_length = INT32_MAX;       ///< the length at which attention is half of an example's time
  std::vector<int> ranks;                     ///< ordered by replica, then by stage
  std::vector<LayerRange> ranges;             ///< in the model's order; a stage runs all that name it
  std::vector<RecomputePolicy> recompute;     ///< one for each layer
  std::set<int> streamed_layers;              ///< whose frozen matrices wait in host memory
  std::vector<MemoryOptions> memory_options;  ///< one for each stage
  int64_t micro_batch_tokens = 0;             ///< the size that a micro-batch is packed to
  int64_t token_capacity = 0;                 ///< its largest size, which is at least the longest example
  int64_t token_multiple = 1;                 ///< sizes are rounded up to this, so start-up knows every shape
  CacheSize cache;                            ///< of each replica

  /// An interleaved schedule has gaps unless its groups of micro-batches are full.
  int micro_batch_multiple() const { return chunks > 1 ? stages : 1; }
  int stage_of(int rank) const { return place_of(rank) % stages; }
  int replica_of(int rank) const { return place_of(rank) / stages; }
  int rank_of(int replica, int stage) const { return ranks[replica * stages + stage]; }
  std::vector<int> layers_of(int stage) const;
  int stage_of_layer(int layer) const {
    auto range = ranges.begin();
    while (layer >= range->first + range->count) ++range;
    return range->stage;
  }

 private:
  int place_of(int rank) const { return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin()); }
};

/// The ranks with each host's together, so that neighbouring stages share a host however the launcher dealt them out.
std::vector<int> ranks_by_host(const std::vector<std::string>& hosts);

}  // namespace pptrain
