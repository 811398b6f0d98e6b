#pragma once

#include <functional>

#include "pptrain/comm/world.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

/// Runs a command that may be under mpirun or srun, so that any error, even one in the config, is printed once.
inline void on_all_ranks(const std::function<Config()>& read_config,
                         const std::function<void(World&, const Config&)>& work) {
  Config config = config_from_overrides({});
  std::exception_ptr bad_config;
  try {
    config = read_config();  // before MPI starts, since its timeout covers that too
  } catch (const std::exception&) {
    bad_config = std::current_exception();
  }
  warn_of_virtual_interfaces();
  World world(config.hardware.timeout_seconds);
  world.guard([&] {
    if (bad_config) std::rethrow_exception(bad_config);
    work(world, config);
  });
}

}  // namespace pptrain
