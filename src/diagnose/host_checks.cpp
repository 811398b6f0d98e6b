#include "host_checks.hpp"

#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/system.hpp"
#include "pptrain/diagnose/device.hpp"

namespace pptrain {
namespace {

std::string fingerprint(const std::string& content) { return std::to_string(std::hash<std::string>()(content)); }

/// The first rank whose text is not rank 0's, or 0.
int first_to_differ(const std::vector<std::string>& texts) {
  const auto found = std::ranges::find_if(texts, [&](const std::string& text) { return text != texts[0]; });
  return found == texts.end() ? 0 : static_cast<int>(found - texts.begin());
}

std::set<std::string> lines_of(const std::string& text) {
  std::set<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.insert(line);
  return lines;
}

void check_world_size(const World& world) {
  // mpirun starts its own helpers through srun, and a shell from `srun --pty` is one task of its step.
  if (launched_by_mpirun() || environment("SLURM_PTY_PORT")) return;
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    const auto tasks = environment(name);
    if (!tasks || *tasks == std::to_string(world.size())) continue;
    refuse(
        "the launcher started {} tasks ({}), but MPI joined {}, so each would train alone. Use `srun --mpi=pmix`, or "
        "the mpirun of {}",
        *tasks, name, world.size(), mpi_version());
  }
}

int number_from(const char* variable) { return std::atoi(environment(variable).value_or("0").c_str()); }

}  // namespace

void check_launch(const World& world, const Config& config) {
  check_world_size(world);
  if (world.size() == 1) return;
  if (const int odd = first_to_differ(world.all_gather(fingerprint(read_file("/proc/self/exe"))))) {
    refuse("rank {} on {} runs another pptrain binary than rank 0. Copy one build to all hosts", odd,
           world.hosts()[odd]);
  }
  std::string settings;
  for (const auto& [key, value] : config.given) {
    // Only rank 0 runs the commands, and they may hold secrets.
    if (!key.ends_with("_command")) settings += fmt::format("{} = {}\n", key, value);
  }
  const std::vector<std::string> all = world.all_gather(settings);
  if (const int odd = first_to_differ(all)) {
    std::vector<std::string> differences;
    std::ranges::set_symmetric_difference(lines_of(all[0]), lines_of(all[odd]), std::back_inserter(differences));
    refuse("rank {} on {} has another config than rank 0 ({}). Copy one file to all hosts", odd, world.hosts()[odd],
           fmt::join(differences, "; "));
  }
}

void require_same_model(const World& world, ModelFiles& files) {
  const std::string config_json = read_file(config_json_of(files));
  if (const int odd = first_to_differ(world.all_gather(files.revision() + fingerprint(config_json)))) {
    refuse(
        "rank {} on {} has another version of {} than rank 0. Copy the model again, or delete it from the cache on "
        "both",
        odd, world.hosts()[odd], files.name());
  }
}

std::string check_output_folder(const fs::path& folder, int64_t bytes, std::string_view setting) {
  fs::path existing = fs::absolute(folder);
  for (std::error_code unreadable; !fs::exists(existing, unreadable);) existing = existing.parent_path();
  if (!fs::is_directory(existing) || access(existing.c_str(), W_OK | X_OK) != 0) {
    refuse("{}: {} is no folder that you can write to. Choose another", setting, existing.string());
  }
  const fs::space_info disk = fs::space(existing);
  const std::string room = format_bytes(static_cast<int64_t>(disk.available));
  // Some network file systems report no size at all.
  if (disk.capacity > 0 && disk.available < static_cast<uintmax_t>(bytes)) {
    refuse("{}: the run needs {} in {}, and its disk has {} free. Make room, or choose another folder", setting,
           format_bytes(bytes), folder.string(), room);
  }
  return fmt::format("{} is writable, with {} free", folder.string(), room);
}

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
      "Start "
      "it with `mpirun --mca btl_tcp_if_include {2} -x NCCL_SOCKET_IFNAME={2}`",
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
