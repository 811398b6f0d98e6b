#include "generation_flags.hpp"
#include "on_all_ranks.hpp"
#include "pptrain/train/evaluate.hpp"

namespace pptrain {
namespace {

std::optional<ExactMatchSettings> exact_match_settings(const Arguments& arguments) {
  if (arguments.flags.contains("generate"))
    return ExactMatchSettings{arguments.value_of("answers"), most_tokens_given(arguments),
                              most_sequences_given(arguments)};
  for (const char* flag : {"answers", "max-tokens", "batch"}) {
    if (arguments.flags.contains(flag)) refuse("--{} is for generated answers. Add --generate", flag);
  }
  return std::nullopt;
}

void run_eval_command(const Arguments& arguments) {
  on_all_ranks([&] { return arguments.config(); },
               [&](World& world, const Config& config) {
                 evaluate_adapter(world, config, arguments.adapter(config), exact_match_settings(arguments));
               });
}

}  // namespace

Command eval_command() {
  return {"eval",
          "eval CONFIG [--generate]",
          "print the evaluation loss with the run's adapter",
          {{"generate", "also answer the prompts, and give each set's share of exact matches"},
           {"answers", "where to write the answers; answers.jsonl in output_dir by default", "FILE"},
           {"max-tokens", "the longest answer; by default 256, or twice the longest expected one", "N"},
           batch_flag,
           adapter_flag,
           no_adapter_flag,
           other_weights_flag},
          run_eval_command};
}

}  // namespace pptrain
