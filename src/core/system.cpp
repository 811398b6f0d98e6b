#include "pptrain/core/system.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include "pptrain/core/files.hpp"
#include "pptrain/core/numbers.hpp"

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

/// The process's cgroup (version 2) and those above it, since each one's limits apply.
std::vector<fs::path> cgroups() {
  std::vector<fs::path> folders{"/sys/fs/cgroup"};
  for (const fs::path& part : fs::path(value_in("/proc/self/cgroup", "0::/"))) folders.push_back(folders.back() / part);
  return folders;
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
  for (const fs::path& group : cgroups()) {
    // Cached files count as used, but are given up on demand.
    const int64_t limit = number_in(group / "memory.max");
    if (limit > 0) available = std::min(available, limit - number_in(group / "memory.stat", "anon "));
  }
  return available;
}

std::optional<int> core_quota() {
  std::optional<int> cores;
  for (const fs::path& group : cgroups()) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period) {
      cores = std::min<int>(cores.value_or(INT32_MAX), divide_up(quota, period));
    }
  }
  return cores;
}

}  // namespace pptrain
