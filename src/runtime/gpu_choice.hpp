#pragma once

#include "pptrain/config/config.hpp"
#include "pptrain/kernels/cuda.hpp"
#include "pptrain/runtime/checks.hpp"

namespace pptrain {

/// The cards that this rank may use; none means the CPU, which is never a fallback for a GPU that does not work.
std::vector<Gpu> candidate_gpus(const HardwareSettings& settings);

struct GpuChoice {
  Gpu gpu;
  int sharing_ranks = 1;
};

/// Gives each rank a card of its own, whether ranks see all cards or one each. Empty on the CPU. All ranks call it.
std::optional<GpuChoice> choose_gpu(const World& world, const std::vector<Gpu>& candidates,
                                    const HardwareSettings& settings, Checks& checks);

}  // namespace pptrain
