#include "command.hpp"
#include "on_all_ranks.hpp"
#include "pptrain/diagnose/commands.hpp"

namespace pptrain {
namespace {

void run_bench_command(const Arguments& arguments) {
  on_all_ranks([&] { return arguments.config_or_defaults(); },
               [&](World& world, const Config& config) {
                 run_bench(world, config, arguments.flags.contains("json"), arguments.value_of("trace"));
               });
}

}  // namespace

Command bench_command() {
  return {"bench",
          "bench [CONFIG] [--json]",
          "time operations and whole steps; needs only the model's config.json",
          {json_flag, {"trace", "write one step's schedule as a Chrome trace", "FILE"}},
          run_bench_command};
}

}  // namespace pptrain
