#include "pptrain/generate/sample.hpp"
#include "generation_flags.hpp"
#include "on_all_ranks.hpp"

namespace pptrain {
namespace {

GenerationSettings generation_settings(const Arguments& arguments) {
  const bool nucleus = arguments.flags.contains("top-p");
  return {most_tokens_given(arguments).value_or(GenerationSettings::usual_tokens),
          most_sequences_given(arguments),
          {arguments.number<float>("temperature", nucleus ? 1 : 0, 0, 100), arguments.number<float>("top-p", 1, 0, 1)},
          arguments.number<uint64_t>("seed", 0, 0, UINT64_MAX)};
}

void sample_as_asked(World& world, const Config& config, const Arguments& arguments) {
  const GenerationSettings settings = generation_settings(arguments);
  if (const auto file = arguments.value_of("prompts")) {
    for (const char* flag : {"prompt", "system", "raw"}) {
      if (arguments.flags.contains(flag))
        refuse("--{} does not go with --prompts, whose records say it all. Leave one out", flag);
    }
    return sample_records(world, config, arguments.adapter(config), *file, settings);
  }
  if (!arguments.flags.contains("prompt")) refuse("there is nothing to answer. Add --prompt TEXT, or --prompts FILE");
  const Question question{arguments.required("prompt"), arguments.value_of("system"), arguments.flags.contains("raw")};
  sample_text(world, config, arguments.adapter(config), question, settings);
}

void run_sample_command(const Arguments& arguments) {
  on_all_ranks([&] { return arguments.config(); },
               [&](World& world, const Config& config) { sample_as_asked(world, config, arguments); });
}

}  // namespace

Command sample_command() {
  return {"sample",
          "sample CONFIG --prompt TEXT",
          "answer with the run's adapter; --prompts FILE answers many",
          {{"prompt", "the user's turn", "TEXT"},
           {"prompts", "answer each record of a data file, and print them as JSON lines", "FILE"},
           {"system", "a system prompt", "TEXT"},
           {"raw", "continue the prompt as text, without the chat template"},
           {"max-tokens", "the longest answer; 256 by default", "N"},
           {"temperature", "0 for greedy decoding, which is the default; 1 by default with --top-p", "T"},
           {"top-p", "draw from the likeliest tokens that together have this probability", "P"},
           {"seed", "for the draws; 0 by default", "N"},
           batch_flag,
           adapter_flag,
           no_adapter_flag,
           other_weights_flag},
          run_sample_command};
}

}  // namespace pptrain
