#pragma once

#include "pptrain/backend/layout.hpp"
#include "pptrain/data/examples.hpp"

namespace pptrain {

/// Examples as one flat run of tokens. Where the device wants a round count, a last sequence without targets fills it.
struct MicroBatch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;    ///< within each sequence
  std::vector<uint32_t> token_keys;  ///< for dropout
  std::vector<int32_t> target_rows;  ///< the tokens that predict a target; rounded up with -1
  std::vector<int32_t> target_labels;
  std::vector<int32_t> target_examples{};  ///< places in the batch
  std::vector<float> target_weights{};     ///< if the targets differ in weight

  int64_t rows() const { return std::ssize(tokens); }
};

/// Packs a batch into micro-batches of nearly equal work, and returns one replica's share of them.
/// `noise` differs from step to step.
std::vector<MicroBatch> pack(const Examples& batch, const Layout& layout, int replica, RandomKey noise);

}  // namespace pptrain
