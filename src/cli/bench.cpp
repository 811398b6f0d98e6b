#include "command.hpp"
#include "on_all_ranks.hpp"
#include "pptrain/diagnose/commands.hpp"

namespace pptrain {
namespace {

void run_bench_command(const Arguments& arguments) {
  on_all_ranks([&] { return arguments.config_or_defaults(); },
               [&](World& world, const Config& config) {
                 run_bench(world, config, arguments.flags.contains("json"), arguments.value_of("trace"),
                           arguments.number<int64_t>("batch", 64, 0, 4096));
               });
}

}  // namespace

Command bench_command() {
  return {"bench",
          "bench [CONFIG] [--json]",
          "time steps and decoding; needs only the model's config.json",
          {json_flag,
           {"trace", "write one step's schedule as a Chrome trace", "FILE"},
           {"batch", "the sequences to decode at once; 64 by default, and 0 leaves decoding out", "N"}},
          run_bench_command};
}

}  // namespace pptrain
