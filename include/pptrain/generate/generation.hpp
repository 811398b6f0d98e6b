#pragma once

// From prompts to answers, as tokens. All ranks make each call.

#include "pptrain/backend/decoding.hpp"
#include "pptrain/comm/world.hpp"
#include "pptrain/pipeline/stage.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

/// One after another in flat lists, which is also how they travel between ranks.
struct Prompts {
  std::vector<int32_t> tokens;
  std::vector<int64_t> ends;
  std::vector<int32_t> stop_tokens;

  int64_t size() const { return std::ssize(ends); }
  std::span<const int32_t> operator[](int64_t index) const;
  void add(std::span<const int32_t> prompt);
  /// From rank 0.
  void broadcast(const World& world);
};

struct GenerationSettings {
  static constexpr int64_t usual_tokens = 256;
  static constexpr int64_t usual_sequences = 64;  ///< for each rank

  int64_t most_tokens = usual_tokens;       ///< of an answer, with its stop token
  std::optional<int64_t> most_sequences{};  ///< at once, on all ranks together
  DrawSettings draw{};
  uint64_t seed = 0;
  bool random_tokens = false;  ///< take the place of the drawn ones, for timing a model with random weights
};

struct Answer {
  std::vector<int32_t> tokens;  ///< without the stop token
  bool stopped = false;         ///< by itself
};

/// Both are called on rank 0, with the prompt's index.
struct AnswerListener {
  std::function<void(int64_t, const Answer&)> on_answer;  ///< in the prompts' order
  std::function<void(int64_t, int32_t)> on_token{};       ///< at once, for the prompts of the first replica
};

/// Adds the cache to a request, for as many sequences as are wanted and fit. Its workload may be empty.
/// If not even a cache for one token fits, neither does the result.
PlanRequest with_cache(const PlanRequest& request, const Prompts& prompts, const GenerationSettings& settings);

/// A stage that was loaded for a request `with_cache`.
struct GeneratingModel {
  Stage& stage;
  const Layout& layout;
  const ModelSpec& spec;
  PassOptions options;
};

void generate(const World& world, const GeneratingModel& model, const Prompts& prompts,
              const GenerationSettings& settings, const AnswerListener& listener);

}  // namespace pptrain
