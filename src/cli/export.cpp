#include "pptrain/export/export.hpp"

#include <iostream>

#include "command.hpp"

namespace pptrain {
namespace {

void run_export_command(const Arguments& arguments) {
  const Config config = arguments.config();
  export_gguf(config.model, arguments.adapter(config), arguments.required("gguf"));
  std::cout << arguments.required("gguf") << '\n';
}

}  // namespace

Command export_command() {
  return {"export",
          "export CONFIG --gguf FILE",
          "write the run's adapter for llama.cpp's --lora",
          {{"gguf", "a new file", "FILE"}, adapter_flag, other_weights_flag},
          run_export_command};
}

}  // namespace pptrain
