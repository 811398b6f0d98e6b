#pragma once

// What the planner may use of the devices and hosts that are there.

#include "gpu_choice.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

// A GPU's reserve is for what a rank uses beside its arena: the driver, the links, and a spare that stays free.

/// The context, the kernels and cuBLASLt's workspace. On an H200 they took 0.55 GiB by the end of a job.
inline constexpr int64_t driver_bytes = 576 * mebibyte;
/// The part of driver_bytes that is already in use when free memory is measured.
inline constexpr int64_t reserve_in_use = 512 * mebibyte;
inline constexpr int64_t spare_bytes = 256 * mebibyte;

/// All ranks call it, before the links are opened.
Machines gather_machines(const World& world, const Backend& backend, const std::optional<GpuChoice>& choice);

/// All ranks call it. Runs `connect`, and adds the GPU memory that this took to device.link_bytes.
void count_link_memory(const World& world, Device& device, const std::function<void()>& connect);
/// By how many bytes links of this size exceed their part of the reserve.
int64_t beyond_reserve(int64_t link_bytes);

}  // namespace pptrain
