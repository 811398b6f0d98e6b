#include "command.hpp"
#include "on_all_ranks.hpp"
#include "pptrain/diagnose/commands.hpp"

namespace pptrain {
namespace {

void run_doctor_command(const Arguments& arguments) {
  on_all_ranks(
      [&] { return arguments.config_or_defaults(); },
      [&](World& world, const Config& config) { run_doctor(world, config, arguments.flags.contains("json")); });
}

}  // namespace

Command doctor_command() {
  return {
      "doctor", "doctor [CONFIG] [--json]", "check GPUs, kernels, links and launcher", {json_flag}, run_doctor_command};
}

}  // namespace pptrain
