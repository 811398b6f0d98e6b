#include "pptrain/base/system.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include "pptrain/base/files.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

/// The rest of the first line that starts with `key`.
std::string value_in(const fs::path& file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

/// 0 where the file is missing or says "max".
int64_t number_in(const fs::path& file, std::string_view key = "") {
  return std::strtoll(value_in(file, key).c_str(), nullptr, 10);
}

/// The process's cgroup for `controller` in version 1, or for "" in version 2, and those above it, since each one's
/// limits apply.
std::vector<fs::path> cgroups(const std::string& controller) {
  std::vector<fs::path> folders{fs::path("/sys/fs/cgroup") / controller};
  std::ifstream lines("/proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(lines, number, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    // In a container, the path can start with groups above the one that is mounted.
    for (const fs::path& part : fs::path(path).relative_path()) {
      std::error_code hidden;
      if (fs::is_directory(folders.back() / part, hidden)) folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

/// Cached files count as used, but are given up on demand. Anonymous and shared memory are not.
int64_t room_in(const fs::path& group, int64_t limit, std::string_view anonymous, std::string_view shared) {
  if (limit <= 0) return INT64_MAX;
  const fs::path use = group / "memory.stat";
  return std::max<int64_t>(0, limit - number_in(use, anonymous) - number_in(use, shared));
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  return value && *value ? std::optional<std::string>(value) : std::nullopt;
}

std::string cache_home() {
  return environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or(".") + "/.cache");
}

bool launched_by_mpirun() { return environment("OMPI_COMM_WORLD_SIZE").has_value(); }

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string processor_name() {
  const std::string name = value_in("/proc/cpuinfo", "model name\t: ");
  return name.empty() ? "CPU" : name;
}

int64_t available_host_bytes() {
  int64_t available = number_in("/proc/meminfo", "MemAvailable:") * kibibyte;
  for (const fs::path& group : cgroups("")) {
    for (const char* limit : {"memory.max", "memory.high"})
      available = std::min(available, room_in(group, number_in(group / limit), "anon ", "shmem "));
  }
  for (const fs::path& group : cgroups("memory")) {
    // The second also covers groups above a container's view.
    for (const int64_t limit :
         {number_in(group / "memory.limit_in_bytes"), number_in(group / "memory.stat", "hierarchical_memory_limit ")})
      available = std::min(available, room_in(group, limit, "total_rss ", "total_shmem "));
  }
  return available;
}

std::optional<int> core_quota() {
  std::optional<int> cores;
  const auto limit_to = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min<int>(cores.value_or(INT32_MAX), divide_up(quota, period));
  };
  for (const fs::path& group : cgroups("")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    limit_to(quota, period);
  }
  for (const fs::path& group : cgroups("cpu"))
    limit_to(number_in(group / "cpu.cfs_quota_us"), number_in(group / "cpu.cfs_period_us"));
  return cores;
}

}  // namespace pptrain
