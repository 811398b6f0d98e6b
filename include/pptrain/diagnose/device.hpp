#pragma once

#include "pptrain/comm/transport.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

struct Device {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Transport> transport;
  Machines machines;
};

/// Gives each rank its device and its links, and says which they are. All ranks call it.
Device open_device(World& world, const Config& config);

}  // namespace pptrain
