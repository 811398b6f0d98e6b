#include "gpu_choice.hpp"

#include <algorithm>
#include <set>
#include <sstream>

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

/// Also finds a card whose driver is missing.
bool has_nvidia_gpu() {
  std::error_code no_pci_bus;
  for (const fs::path& device : fs::directory_iterator("/sys/bus/pci/devices", no_pci_bus)) {
    if (read_file(device / "vendor").starts_with("0x10de") && read_file(device / "class").starts_with("0x03"))
      return true;
  }
  return nvidia_driver_loaded();
}

std::string visibility_note() {
  const auto visible = environment("CUDA_VISIBLE_DEVICES");
  return visible ? fmt::format(" (CUDA_VISIBLE_DEVICES=\"{}\")", *visible) : "";
}

}  // namespace

std::vector<Gpu> candidate_gpus(const HardwareSettings& settings) {
  if (settings.device == DeviceKind::cpu || (!settings.device && !has_nvidia_gpu())) return {};
  try {
    return visible_gpus();
  } catch (const Refusal& cause) {
    refuse(R"(hardware.device is "{}", but {}. To train on the CPU, far more slowly, set hardware.device = "cpu")",
           settings.device ? "cuda" : "auto", cause.what());
  }
}

std::optional<GpuChoice> choose_gpu(const World& world, const std::vector<Gpu>& candidates,
                                    const HardwareSettings& settings, Checks& checks) {
  const Gpu own = candidates.empty() ? Gpu{} : candidates[world.local_rank() % candidates.size()];
  std::string seen;
  for (const Gpu& gpu : candidates) seen += gpu.uuid + "\n";
  const std::vector<std::string> all_seen = world.all_gather(seen);
  const std::vector<std::string> taken = world.all_gather(own.uuid);
  if (std::ranges::count(taken, "") == world.size()) return std::nullopt;
  if (std::ranges::count(taken, "") > 0) {
    refuse(R"(hardware.device is "auto", and only some hosts have a GPU. Leave the others out, or set it to "cpu")");
  }

  std::set<std::string> on_host;
  std::multiset<std::string> used;
  for (const int rank : world.neighbours()) {
    std::istringstream uuids(all_seen[rank]);
    for (std::string uuid; uuids >> uuid;) on_host.insert(uuid);
    used.insert(taken[rank]);
  }
  const int sharing = static_cast<int>(used.count(own.uuid));
  if (sharing > 1 && !settings.share_gpu) {
    refuse(
        "hardware.device: {0} ranks on {1} would share GPUs, of which they see {2}{3}. Start {2} rank(s) there, give "
        "each task a GPU, or for a test set hardware.share_gpu = true",
        used.size(), host_name(), on_host.size(), visibility_note());
  }
  if (on_host.size() > used.size()) {
    checks.warn(fmt::format("{0} of the {1} GPUs on {2} stay idle. `mpirun -N {1} pptrain CONFIG` uses them all",
                            on_host.size() - used.size(), on_host.size(), host_name()));
  }
  return GpuChoice{own, sharing};
}

}  // namespace pptrain
