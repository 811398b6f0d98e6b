#include "pptrain/export/export.hpp"

#include <iostream>

#include "command.hpp"

namespace pptrain {
namespace {

void run_export_command(const Arguments& arguments) {
  const Config config = arguments.config();
  const bool per_expert = arguments.flags.contains("per-expert");
  if (per_expert && arguments.flags.contains("gguf")) refuse("--gguf and --per-expert are both given. Keep one");
  const std::string& output = arguments.required(per_expert ? "per-expert" : "gguf");
  (per_expert ? export_per_expert : export_gguf)(config.model, arguments.adapter(config), output);
  std::cout << output << '\n';
}

}  // namespace

Command export_command() {
  return {"export",
          "export CONFIG --gguf FILE",
          "write the run's adapter for llama.cpp's --lora, or its experts for vLLM",
          {{"gguf", "a new file, for llama.cpp", "FILE"},
           {"per-expert", "instead, a new folder in which each expert has its own matrices, for vLLM", "DIR"},
           adapter_flag,
           other_weights_flag},
          run_export_command};
}

}  // namespace pptrain
