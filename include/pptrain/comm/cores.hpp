#pragma once

#include "pptrain/comm/world.hpp"

namespace pptrain {

/// Sets this rank's threads so that the ranks of a host together use each of the job's cores once.
/// OMP_NUM_THREADS overrides the count. All ranks call it, before their first parallel work. Returns what it did.
std::string take_share_of_cores(const World& world);

}  // namespace pptrain
