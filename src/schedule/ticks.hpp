#pragma once

#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// A transfer goes into the lists of both its ends.
void append_action(const Action& action, Schedule& schedule);
/// The passes of one tick of plain 1F1B, and then its sends, if there were no end of micro-batches.
std::vector<Action> actions_in_tick(int stages, int tick, bool with_backward);

}  // namespace pptrain
