#include "pptrain/diagnose/device.hpp"

#include "pptrain/comm/cores.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/kernels/cpu.hpp"

namespace pptrain {

Device open_device(World& world, const Config& config) {
  take_share_of_cores(world);
  Device device;
  device.backend = make_cpu_backend(static_cast<int>(world.neighbours().size()));
  device.transport = make_mpi_transport(world, *device.backend);
  for (const std::string& bytes : world.all_gather(std::to_string(device.backend->free_bytes()))) {
    device.machines.capacities.push_back(std::stoll(bytes));
  }
  return device;
}

}  // namespace pptrain
