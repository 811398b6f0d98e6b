#pragma once

#include "pptrain/runtime/loaded_model.hpp"
#include "token_usage.hpp"

namespace pptrain {

/// Decides which tokens a run trains besides those of lora.init_from, and gives them to the model. All ranks make each
/// call, and rank 0 has the arguments that describe the run and its data.
class TrainedTokens {
 public:
  /// Takes those that the config names. `stored` is the identity of the run that is continued, which keeps its tokens.
  TrainedTokens(const World& world, const Config& config, LoadedModel& model, const Identity& stored, bool has_pairs);

  /// Before the model loads. A new run adds the tokens that its data depends on and the model has never trained.
  void settle(WeightSource& weights, const std::optional<TokenUsage>& usage);
  /// Empty until the list is final.
  Identity identity() const;

 private:
  void take(const std::set<int32_t>& tokens);
  void take_untrained(const std::set<int32_t>& untrained, const std::optional<TokenUsage>& usage);

  const World& world_;
  const Config& config_;
  LoadedModel& model_;
  bool has_pairs_;
  bool is_final_;
  std::set<int32_t> tokens_;
};

}  // namespace pptrain
