#pragma once

#include "pptrain/runtime/loaded_model.hpp"
#include "token_usage.hpp"

namespace pptrain {

/// Refuses data that depends on tokens whose rows in the embedding or the head were never trained. With `tolerated` it
/// only warns. All ranks call it, and rank 0 has the `usage`.
void check_tokens_are_trained(const World& world, const LoadedModel& model, WeightSource& weights,
                              const std::optional<TokenUsage>& usage, bool tolerated);

}  // namespace pptrain
