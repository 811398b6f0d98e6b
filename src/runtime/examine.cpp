#include "pptrain/runtime/examine.hpp"

#include <algorithm>

#include "capacities.hpp"
#include "links.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/comm/cores.hpp"
#include "pptrain/kernels/cpu.hpp"
#include "pptrain/runtime/host_checks.hpp"

namespace pptrain {
namespace {

std::unique_ptr<Backend> open_gpu(const GpuChoice& choice, Checks& checks) {
  auto backend = make_cuda_backend(choice.gpu);
  const int64_t free = backend->free_bytes();
  const int64_t foreign = choice.gpu.total_bytes - free - choice.sharing_ranks * reserve_in_use;
  const std::string state = fmt::format("other processes hold about {} of {}. `nvidia-smi` lists them",
                                        format_bytes(foreign), backend->description());
  if (foreign > 0 && free < reserve_in_use) {
    refuse("hardware.device: {}; stop them, or choose other cards with CUDA_VISIBLE_DEVICES", state);
  }
  if (foreign > 2 * gibibyte) checks.warn(state);
  return backend;
}

void check_kernels(Backend& backend, DType precision, Depth depth, Checks& checks) {
  const std::vector<Comparison> results = check_conformance(backend, precision, depth);
  for (const Comparison& result : results) {
    if (result.passed()) continue;
    checks.reject(
        fmt::format("hardware.device: {} gives a wrong result for {} (error {:.2g}, allowed {:.2g}). Undo any "
                    "overclocking and try another card; if all fail, report `pptrain doctor --json`",
                    backend.description(), result.name, result.error, result.bound));
  }
  checks.note(fmt::format("{} of {} results match the reference", std::ranges::count_if(results, &Comparison::passed),
                          results.size()));
}

}  // namespace

std::optional<Device> examine_machine(World& world, const Config& config, Depth depth, Checks& checks) {
  const bool in_step = checks.run("launch", [&] {
    check_launch(world, config);
    checks.note(fmt::format("{} rank(s), with one binary and one config", world.size()));
  });
  if (!in_step) return std::nullopt;
  checks.run("cores", [&] { checks.note(take_share_of_cores(world)); });
  checks.run("shared memory", [&] { check_shared_memory(world, checks); });

  std::vector<Gpu> candidates;
  std::optional<GpuChoice> choice;
  Device device;
  const auto open = [&] {
    device.backend = choice ? open_gpu(*choice, checks) : make_cpu_backend(static_cast<int>(world.neighbours().size()));
    checks.note(device.backend->description());
  };
  if (!checks.run("device", [&] { candidates = candidate_gpus(config.hardware); }) ||
      !checks.run("device", [&] { choice = choose_gpu(world, candidates, config.hardware, checks); }) ||
      !checks.run("device", open)) {
    return std::nullopt;
  }
  device.machines = gather_machines(world, *device.backend, choice);
  if (!checks.run("device", [&] { device.precision = device.machines.precision(config.model.precision); }))
    return std::nullopt;
  checks.run("kernels", [&] { check_kernels(*device.backend, device.precision, depth, checks); });
  device.machines = gather_machines(world, *device.backend, choice);  // the kernels have taken memory
  device.sharing_ranks = choice ? choice->sharing_ranks : 1;
  bool linked = false;
  count_link_memory(world, device, [&] {
    linked = checks.run("links", [&] { open_links(world, config.hardware, depth, device, checks); });
  });
  if (!linked) return std::nullopt;
  device.machines.host_bytes = gather_machines(world, *device.backend, choice).host_bytes;
  return device;
}

Device open_device(World& world, const Config& config) {
  Checks checks(world);
  std::optional<Device> device = examine_machine(world, config, Depth::quick, checks);
  checks.enforce();
  const std::vector<std::string> devices = world.all_gather(device->backend->description());
  for (int rank = 0; world.is_root() && rank < world.size(); ++rank) {
    log("Rank {} on {}: {}", rank, world.hosts()[rank], devices[rank]);
  }
  if (world.is_root() && world.size() > 1) log("Links: {}", device->transport->description());
  return std::move(*device);
}

}  // namespace pptrain
