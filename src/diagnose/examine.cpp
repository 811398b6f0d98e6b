#include "examine.hpp"

#include <algorithm>

#include "gpu_choice.hpp"
#include "host_checks.hpp"
#include "links.hpp"
#include "pptrain/comm/cores.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/system.hpp"
#include "pptrain/kernels/cpu.hpp"

namespace pptrain {
namespace {

// The part of a GPU's reserve that the context, cuBLASLt's workspace and the links hold when free memory is measured.
constexpr int64_t reserve_in_use = 512 * mebibyte;

constexpr int64_t display_headroom = 768 * mebibyte;  // for the windows that its user opens during the run

/// The drivers and libraries of each rank grow as they are used.
int64_t plannable_host_bytes(int64_t ranks) { return available_host_bytes() - ranks * 512 * mebibyte; }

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

void check_precision(const Config& config, const Backend& backend) {
  const DType native = traits_of(backend.kind()).precision;
  if (config.model.precision.value_or(native) == native) return;
  refuse(R"(model.precision is "{}", but the {} computes in {}. Set it to "auto")", name_of(*config.model.precision),
         backend.kind() == DeviceKind::cpu ? "CPU" : "GPU", name_of(native));
}

void check_kernels(Backend& backend, Depth depth, Checks& checks) {
  const std::vector<Comparison> results = check_conformance(backend, depth);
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

int64_t capacity_of(const Gpu& gpu, int64_t free_bytes) {
  return std::min(gpu.total_bytes, free_bytes + reserve_in_use) - (gpu.drives_display ? display_headroom : 0);
}

Machines gather_machines(const World& world, const Backend& backend, const std::optional<GpuChoice>& choice) {
  world.barrier();  // so that each rank sees what the others have taken
  const int64_t capacity =
      choice ? capacity_of(choice->gpu, backend.free_bytes() / choice->sharing_ranks) : backend.free_bytes();
  const auto capacities = world.all_gather(std::to_string(capacity));
  const auto names = world.all_gather(choice ? choice->gpu.name : "");
  const auto host_bytes = world.all_gather(std::to_string(plannable_host_bytes(std::ssize(world.neighbours()))));
  Machines machines{backend.kind(), {}, {}};
  for (int rank = 0; rank < world.size(); ++rank) {
    machines.ranks.push_back({std::stoll(capacities[rank]), speed_of_card(names[rank]), world.hosts()[rank]});
    if (choice) machines.host_bytes.emplace(world.hosts()[rank], std::stoll(host_bytes[rank]));
  }
  return machines;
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
    check_precision(config, *device.backend);
  };
  if (!checks.run("device", [&] { candidates = candidate_gpus(config.hardware); }) ||
      !checks.run("device", [&] { choice = choose_gpu(world, candidates, config.hardware, checks); }) ||
      !checks.run("device", open)) {
    return std::nullopt;
  }
  checks.run("kernels", [&] { check_kernels(*device.backend, depth, checks); });
  if (!checks.run("links", [&] { open_links(world, config.hardware, depth, device, checks); })) return std::nullopt;
  device.machines = gather_machines(world, *device.backend, choice);
  return device;
}

Plan settle_plan(World& world, PlanRequest request, Device& device) {
  Plan plan = make_plan(request);
  if (plan.layout.replicas > 1) {
    const int64_t before = device.backend->free_bytes();
    join_replicas(world, request.settings, plan.layout, device);
    // NCCL's buffers for the sum can outgrow the reserve, so the same stages are planned again with what is left.
    const auto taken = world.all_gather(std::to_string(device.uses_nccl ? before - device.backend->free_bytes() : 0));
    for (int rank = 0; rank < world.size(); ++rank)
      request.machines.ranks[rank].capacity_bytes -= std::stoll(taken[rank]);
    request.settings.stages = plan.layout.stages;
    plan = make_plan(request);
  }
  if (world.is_root()) log_line(plan.summary());
  return plan;
}

Machines local_machines(const HardwareSettings& settings) {
  std::vector<Gpu> gpus;
  try {
    gpus = candidate_gpus(settings);
  } catch (const Refusal&) {
    refuse("this machine has no GPU to plan for (hardware.device). Describe the cards, as in --gpus 2x24GiB");
  }
  if (gpus.empty()) {
    const int64_t ranks = std::max(settings.stages.value_or(1), std::ssize(settings.memory_limits));
    return {DeviceKind::cpu,
            std::vector<RankDevice>(std::min<int64_t>(ranks, 1024), {available_host_bytes() / ranks, {}, {}}),
            {}};
  }
  Machines machines{DeviceKind::cuda, {}, {{host_name(), plannable_host_bytes(std::ssize(gpus))}}};
  for (const Gpu& gpu : gpus) {
    machines.ranks.push_back(
        {capacity_of(gpu, make_cuda_backend(gpu)->free_bytes()), speed_of_card(gpu.name), host_name()});
  }
  return machines;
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
