#include "command.hpp"
#include "on_all_ranks.hpp"
#include "pptrain/train/train.hpp"

namespace pptrain {
namespace {

void run_eval_command(const Arguments& arguments) {
  on_all_ranks([&] { return arguments.config(); },
               [&](World& world, const Config& config) { evaluate_adapter(world, config, arguments.adapter(config)); });
}

}  // namespace

Command eval_command() {
  return {"eval",
          "eval CONFIG",
          "print the evaluation loss with the run's adapter",
          {adapter_flag, no_adapter_flag, other_weights_flag},
          run_eval_command};
}

}  // namespace pptrain
