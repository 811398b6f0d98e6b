#pragma once

#include <utility>

#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// Calls `visit(action)` in an order in which the stages could run them, if each transfer blocks both of its ends.
/// A transfer is visited once. Returns false on a deadlock.
template <class Visit>
bool walk(const Schedule& schedule, const Visit& visit) {
  std::vector<size_t> done(schedule.size());
  const auto ended = [&](size_t stage) { return done[stage] == schedule[stage].size(); };
  const auto advance = [&](size_t stage) {
    if (ended(stage)) return false;
    const Action& action = schedule[stage][done[stage]];
    if (action.is_transfer()) {
      const size_t peer = action.counterpart().range % schedule.size();
      if (ended(peer) || schedule[peer][done[peer]] != action.counterpart()) return false;
      ++done[peer];
    }
    ++done[stage];
    visit(action);
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t stage = 0; stage < schedule.size(); ++stage) {
      while (advance(stage)) moved = true;
    }
  }
  for (size_t stage = 0; stage < schedule.size(); ++stage) {
    if (!ended(stage)) return false;
  }
  return true;
}

}  // namespace pptrain
