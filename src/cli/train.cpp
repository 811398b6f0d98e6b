#include "pptrain/train/train.hpp"

#include "command.hpp"
#include "on_all_ranks.hpp"
#include "pptrain/base/stop.hpp"

namespace pptrain {

Command train_command() {
  return {"", "CONFIG", "train or resume, alone or under mpirun or srun", {}, [](const Arguments& arguments) {
            turn_signals_into_stop();
            on_all_ranks([&] { return arguments.config(); }, train);
          }};
}

}  // namespace pptrain
