#pragma once

#include "pptrain/model/pass.hpp"

namespace pptrain {

/// The cosines and sines of each RoPE that the model has, with a row for each position. Under LongRoPE a second such
/// part follows, for long sequences.
class RopeTables {
 public:
  explicit RopeTables(const Placement& place);

  void fill(Backend& backend) const;
  /// The content of Pass::long_rope_rows. When generating, `lengths` has that of each token's sequence.
  std::vector<int32_t> long_rope_rows(std::span<const int32_t> positions, std::span<const int32_t> lengths) const;
  Rope for_pass(const Pass& pass, const RopeSpec& spec) const;

 private:
  struct Table {
    RopeSpec spec;
    Tensor values;
  };

  int64_t positions_;
  std::vector<Table> tables_;
};

/// Whether keys that were cached while a sequence had `before` tokens no longer hold at `now`, as under LongRoPE.
bool outdates_cache(const ModelSpec& model, int64_t before, int64_t now);

}  // namespace pptrain
