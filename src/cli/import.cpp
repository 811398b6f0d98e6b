#include "pptrain/import/import.hpp"

#include <unistd.h>

#include <iostream>

#include "command.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

void run_import_command(const Arguments& arguments) {
  if (!arguments.config_file) refuse("name a YAML file, as in `pptrain import qlora.yml > job.toml`");
  if (!arguments.overrides.empty()) refuse("--set does not go with import. Edit the config that it prints");
  const ImportedConfig imported = import_config(*arguments.config_file, arguments.number("gpus", 1, 1, 65536));
  std::cout << imported.toml;
  if (isatty(STDOUT_FILENO) == 1) return;  // the config's comments say the same
  for (const std::string& difference : imported.differences) log("Not carried over as it is: {}", difference);
}

}  // namespace

Command import_command() {
  return {"import",
          "import FILE",
          "print the config for a YAML file of Axolotl or LLaMA-Factory",
          {{"gpus", "how many GPUs the job ran on, since that multiplies its batch; 1 by default", "N"}},
          run_import_command};
}

}  // namespace pptrain
