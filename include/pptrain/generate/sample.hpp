#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/config/adapter_choice.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {

struct Sampling {
  std::string prompt;
  std::optional<std::string> system;
  bool raw = false;  ///< the prompt is text to continue, not a chat's first turn
  int64_t most_tokens = 0;
  double temperature = 0;  ///< 0 for greedy
  double top_p = 1;
  uint64_t seed = 0;
};
/// Prints an answer on rank 0. All ranks call it.
void sample_text(World& world, const Config& config, const AdapterChoice& adapter, const Sampling& sampling);

/// Draws from the likeliest tokens that together have a probability of `top_p`.
int32_t choose_token(std::span<const float> logits, double temperature, double top_p, RandomKey chance);

}  // namespace pptrain
