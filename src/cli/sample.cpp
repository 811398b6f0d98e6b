#include "pptrain/generate/sample.hpp"
#include "command.hpp"
#include "on_all_ranks.hpp"

namespace pptrain {
namespace {

Sampling sampling_of(const Arguments& arguments) {
  const bool nucleus = arguments.flags.contains("top-p");
  return {arguments.required("prompt"),
          arguments.value_of("system"),
          arguments.flags.contains("raw"),
          arguments.number<int64_t>("max-tokens", 256, 1, 1 << 20),
          arguments.number<double>("temperature", nucleus ? 1 : 0, 0, 100),
          arguments.number<double>("top-p", 1, 0, 1),
          arguments.number<uint64_t>("seed", 0, 0, UINT64_MAX)};
}

void run_sample_command(const Arguments& arguments) {
  on_all_ranks([&] { return arguments.config(); },
               [&](World& world, const Config& config) {
                 sample_text(world, config, arguments.adapter(config), sampling_of(arguments));
               });
}

}  // namespace

Command sample_command() {
  return {"sample",
          "sample CONFIG --prompt TEXT",
          "print an answer with the run's adapter",
          {{"prompt", "the user's turn", "TEXT"},
           {"system", "a system prompt", "TEXT"},
           {"raw", "continue the prompt as text, without the chat template"},
           {"max-tokens", "the longest answer; 256 by default", "N"},
           {"temperature", "0 for greedy decoding, which is the default; 1 by default with --top-p", "T"},
           {"top-p", "draw from the likeliest tokens that together have this probability", "P"},
           {"seed", "for the draws; 0 by default", "N"},
           adapter_flag,
           no_adapter_flag,
           other_weights_flag},
          run_sample_command};
}

}  // namespace pptrain
