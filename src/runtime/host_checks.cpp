#include "pptrain/runtime/host_checks.hpp"

#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {
namespace {

int number_from(const char* variable) { return std::atoi(environment(variable).value_or("0").c_str()); }

}  // namespace

void check_shared_memory(const World& world, Checks& checks) {
  std::error_code missing;
  const auto available = static_cast<int64_t>(fs::space("/dev/shm", missing).available);
  const int64_t ranks = std::ssize(world.neighbours());
  const std::string state = fmt::format("/dev/shm has {} free", format_bytes(missing ? 0 : available));
  if (world.local_rank() > 0) return;
  if (ranks == 1 || available >= ranks * 128 * mebibyte) return checks.note(state);
  checks.warn(state + ", and ranks on one host talk through it. Start Docker with --shm-size=2g or --ipc=host");
}

std::string virtual_interface_warning() {
  if (environment("OMPI_MCA_btl_tcp_if_include") || environment("OMPI_MCA_btl_tcp_if_exclude")) return {};
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  std::vector<std::string> local;
  std::vector<std::string> real;
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    const bool usable = entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET && (entry->ifa_flags & IFF_UP) != 0;
    if (!usable || (entry->ifa_flags & IFF_LOOPBACK) != 0) continue;
    const std::string name = entry->ifa_name;
    const bool is_local = std::ranges::any_of(std::array{"docker", "veth", "br-", "virbr", "cni", "podman"},
                                              [&](const char* prefix) { return name.starts_with(prefix); });
    (is_local ? local : real).push_back(name);
  }
  freeifaddrs(list);
  if (local.empty() || real.empty()) return {};
  return fmt::format(
      "{0} has virtual interfaces ({1}) that other hosts cannot reach, and a job on several hosts can hang on them. "
      "Start it with `mpirun --mca btl_tcp_if_include {2} -x NCCL_SOCKET_IFNAME={2}`",
      host_name(), fmt::join(local, ", "), real.front());
}

void warn_of_virtual_interfaces() {
  const bool mpirun = launched_by_mpirun();
  const bool several_hosts = mpirun ? number_from("OMPI_COMM_WORLD_LOCAL_SIZE") < number_from("OMPI_COMM_WORLD_SIZE")
                                    : number_from("SLURM_STEP_NUM_NODES") > 1;
  if (!several_hosts || number_from(mpirun ? "OMPI_COMM_WORLD_LOCAL_RANK" : "SLURM_LOCALID") > 0) return;
  if (const std::string warning = virtual_interface_warning(); !warning.empty()) log("pptrain: warning: {}", warning);
}

}  // namespace pptrain
