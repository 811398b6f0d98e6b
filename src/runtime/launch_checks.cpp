// All ranks must run the same job.

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/runtime/host_checks.hpp"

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

}  // namespace pptrain
