#pragma once

// What the planner may use of the devices and hosts that are there.

#include "gpu_choice.hpp"
#include "pptrain/plan/machines.hpp"

namespace pptrain {

/// The part of a GPU's reserve that the context, cuBLASLt's workspace and the links hold when free memory is measured.
inline constexpr int64_t reserve_in_use = 512 * mebibyte;

/// All ranks call it.
Machines gather_machines(const World& world, const Backend& backend, const std::optional<GpuChoice>& choice);

}  // namespace pptrain
