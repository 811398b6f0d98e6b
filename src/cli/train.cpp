#include "pptrain/train/train.hpp"

#include "command.hpp"
#include "on_all_ranks.hpp"

namespace pptrain {

Command train_command() {
  return {"", "CONFIG", "train, alone or under mpirun or srun", {}, [](const Arguments& arguments) {
            on_all_ranks([&] { return arguments.config(); }, train);
          }};
}

}  // namespace pptrain
