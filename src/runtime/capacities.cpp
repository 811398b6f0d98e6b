#include "capacities.hpp"

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {
namespace {

constexpr int64_t display_headroom = 768 * mebibyte;  // for the windows that its user opens during the run

/// The drivers and libraries of each rank grow as they are used.
int64_t plannable_host_bytes(int64_t ranks) { return available_host_bytes() - ranks * 512 * mebibyte; }

int64_t capacity_of(const Gpu& gpu, int64_t free_bytes) {
  return std::min(gpu.total_bytes, free_bytes + reserve_in_use) - (gpu.drives_display ? display_headroom : 0);
}

}  // namespace

Machines gather_machines(const World& world, const Backend& backend, const std::optional<GpuChoice>& choice) {
  world.barrier();  // so that each rank sees what the others have taken
  const int64_t capacity =
      choice ? capacity_of(choice->gpu, backend.free_bytes() / choice->sharing_ranks) : backend.free_bytes();
  const auto capacities = world.all_gather(std::to_string(capacity));
  const auto names = world.all_gather(choice ? choice->gpu.name : "");
  const auto architectures = world.all_gather(std::to_string(choice ? choice->gpu.architecture : 0));
  const auto host_bytes = world.all_gather(std::to_string(plannable_host_bytes(std::ssize(world.neighbours()))));
  Machines machines{backend.kind(), {}, {}};
  for (int rank = 0; rank < world.size(); ++rank) {
    machines.ranks.push_back({std::stoll(capacities[rank]), speed_of_card(names[rank]), world.hosts()[rank],
                              std::stoi(architectures[rank])});
    if (choice) machines.host_bytes.emplace(world.hosts()[rank], std::stoll(host_bytes[rank]));
  }
  return machines;
}

void count_link_memory(const World& world, Device& device, const std::function<void()>& connect) {
  const auto free_bytes = [&] {
    world.barrier();  // ranks may share a card, so none may allocate while another measures
    const int64_t bytes = device.backend->free_bytes();
    world.barrier();
    return bytes;
  };
  const int64_t before = free_bytes();
  connect();
  const int64_t taken = (before - free_bytes()) / device.sharing_ranks;
  if (device.backend->kind() == DeviceKind::cuda) device.link_bytes += taken;
}

int64_t beyond_reserve(int64_t link_bytes) {
  return std::max<int64_t>(0, driver_bytes + link_bytes + spare_bytes - traits_of(DeviceKind::cuda).reserved_bytes);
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
    machines.ranks.push_back({capacity_of(gpu, make_cuda_backend(gpu)->free_bytes()), speed_of_card(gpu.name),
                              host_name(), gpu.architecture});
  }
  return machines;
}

}  // namespace pptrain
