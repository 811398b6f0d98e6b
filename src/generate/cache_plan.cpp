#include "pptrain/base/error.hpp"
#include "pptrain/generate/generation.hpp"

namespace pptrain {
namespace {

/// A larger pass gains little speed, and holds up the sequences that share it.
constexpr int64_t usual_pass_tokens = 2048;

/// Under LongRoPE, a sequence passes whole once more when it outgrows the short frequencies.
int64_t longest_prefill(const ModelSpec& model, int64_t longest_prompt, int64_t longest_sequence) {
  int64_t longest = longest_prompt;
  for (const RopeSpec& rope : model.ropes()) {
    if (rope.is_long(longest_sequence)) longest = std::max(longest, rope.short_length + 1);
  }
  return longest;
}

PlanRequest sized_for(PlanRequest request, const Prompts& prompts, int64_t most_tokens, int64_t sequences,
                      int64_t pass_tokens) {
  int64_t longest = 0;
  for (int64_t index = 0; index < prompts.size(); ++index) longest = std::max(longest, std::ssize(prompts[index]));
  request.cache = {sequences, longest + most_tokens};
  Workload& work = request.workload;
  // Any prompt has room beside a token of each other sequence.
  work.longest_example = std::max(work.longest_example,
                                  longest_prefill(request.model.spec, longest, request.cache.tokens) + sequences - 1);
  if (work.mean_example == 0) work.mean_example = divide_up(std::ssize(prompts.tokens), prompts.size());
  const int64_t tokens =
      std::max(work.longest_example, std::min(pass_tokens, std::max(work.step_tokens, std::ssize(prompts.tokens))));
  work.step_tokens = std::max(work.step_tokens, tokens * std::ssize(request.machines.ranks));
  request.settings.micro_batch_tokens = tokens;
  request.settings.chunks = 1;
  request.settings.recompute = RecomputePolicy::recompute;  // so that no layer keeps activations of its own
  return request;
}

/// With fewer sequences and smaller passes, until it fits.
std::optional<PlanRequest> largest_fitting(const PlanRequest& request, const Prompts& prompts,
                                           const GenerationSettings& settings, bool may_stream) {
  const int64_t usual = GenerationSettings::usual_sequences * std::ssize(request.machines.ranks);
  int64_t sequences = std::min(prompts.size(), settings.most_sequences.value_or(usual));
  int64_t pass_tokens = request.settings.micro_batch_tokens.value_or(usual_pass_tokens);
  while (true) {
    // With some to spare, since the weights' own types and the links may yet take a little more.
    const Plan plan =
        find_plan(sized_for(request, prompts, settings.most_tokens, sequences + sequences / 8, pass_tokens));
    if (plan.fits && (may_stream || plan.layout.streamed_layers.empty()))
      return sized_for(request, prompts, settings.most_tokens, sequences, pass_tokens);
    if (pass_tokens == 0) return std::nullopt;
    sequences = std::max<int64_t>(1, sequences * 2 / 3);
    pass_tokens = sequences == 1 ? 0 : divide_up(pass_tokens * 2, 3);
  }
}

}  // namespace

PlanRequest with_cache(const PlanRequest& request, const Prompts& prompts, const GenerationSettings& settings) {
  // Streamed weights would cross the link once for every token.
  for (const bool may_stream : {false, true}) {
    if (const auto found = largest_fitting(request, prompts, settings, may_stream)) return *found;
  }
  PlanRequest least = sized_for(request, prompts, 1, 1, 0);
  if (find_plan(least).fits)
    refuse("the cache for an answer of {} tokens does not fit. Lower --max-tokens", settings.most_tokens);
  return least;
}

}  // namespace pptrain
