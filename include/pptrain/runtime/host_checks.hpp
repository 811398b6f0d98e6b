#pragma once

#include "pptrain/config/config.hpp"
#include "pptrain/runtime/checks.hpp"

namespace pptrain {

/// Checks that the MPI world is as large as the launcher's, and all ranks run one binary with one config.
void check_launch(const World& world, const Config& config);
void check_shared_memory(const World& world, Checks& checks);
/// Empty if the host has no interface that MPI or NCCL could pick by mistake, or the user has chosen one.
std::string virtual_interface_warning();

}  // namespace pptrain
