#pragma once

#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

/// Answers rank 0's questions about the checkpoint's embedding and head. Each table is read by a rank that will load
/// it, so that no other needs its shard. All ranks make each call, and only rank 0's arguments count.
class FrozenTables {
 public:
  FrozenTables(const World& world, const LoadedModel& model, WeightSource& weights, std::vector<int32_t> end_tokens);

  std::span<const int32_t> end_tokens() const { return end_tokens_; }
  /// Stands in `rows` for the mean of a table.
  int32_t mean_token() const { return model_.setup().spec.vocabulary; }
  /// On all ranks.
  std::set<int32_t> untrained(TokenTable table, std::vector<int32_t> tokens) const;
  /// On rank 0, by token.
  std::map<int32_t, std::vector<float>> rows(TokenTable table, const std::set<int32_t>& wanted) const;

 private:
  int reader_of(TokenTable table) const;
  StoredMatrix stored(TokenTable table) const;

  const World& world_;
  const LoadedModel& model_;
  WeightSource& weights_;
  std::vector<int32_t> end_tokens_;
};

}  // namespace pptrain
