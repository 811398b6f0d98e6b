#pragma once

#include "pptrain/runtime/checks.hpp"
#include "pptrain/runtime/conformance.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

/// The checks that a run and `doctor` share. It goes on as far as it can; without a usable device it returns none.
std::optional<Device> examine_machine(World& world, const Config& config, Depth depth, Checks& checks);

}  // namespace pptrain
