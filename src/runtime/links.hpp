#pragma once

#include "pptrain/runtime/checks.hpp"
#include "pptrain/runtime/conformance.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

/// Sets device.transport, after a known pattern has crossed every link both ways. Where NCCL fails that, MPI takes
/// over.
void open_links(World& world, const HardwareSettings& settings, Depth depth, Device& device, Checks& checks);
/// The same for the sum over the replicas, and for the link from each replica's last stage to its first.
void join_replicas(World& world, const HardwareSettings& settings, const Layout& layout, Device& device);

}  // namespace pptrain
