#include "pptrain/comm/cores.hpp"

#include <fmt/format.h>
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

cpu_set_t cores_of(pid_t process) {
  cpu_set_t cores{};
  sched_getaffinity(process, sizeof cores, &cores);
  return cores;
}

bool user_chose_binding() {
  const std::array names{"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
                         "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_orte_rankfile",
                         "PRTE_MCA_hwloc_default_binding_policy"};
  return std::ranges::any_of(names, [](const char* name) { return environment(name).has_value(); });
}

/// Plain `mpirun -np 1` and `-np 2` pin each rank to one core. mpirun itself may run on all that the job was given.
void undo_default_pinning(int ranks_on_host) {
  if (!launched_by_mpirun() || user_chose_binding()) return;
  const cpu_set_t own = cores_of(0);
  const cpu_set_t allowed = cores_of(getppid());
  if (CPU_COUNT(&own) < CPU_COUNT(&allowed) / ranks_on_host) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

std::string take_share_of_cores(const World& world) {
  const cpu_set_t at_start = cores_of(0);
  const std::vector<int> neighbours = world.neighbours();
  const int ranks_on_host = static_cast<int>(neighbours.size());
  undo_default_pinning(ranks_on_host);

  const cpu_set_t own = cores_of(0);
  const auto all = world.all_gather({reinterpret_cast<const char*>(&own), sizeof own});
  const auto sharing = std::ranges::count_if(neighbours, [&](int rank) {
    cpu_set_t common{};
    std::memcpy(&common, all[rank].data(), sizeof common);
    CPU_AND(&common, &common, &own);
    return CPU_COUNT(&common) > 0;
  });
  const int share = std::min<int>(CPU_COUNT(&own) / sharing, core_quota().value_or(CPU_SETSIZE) / ranks_on_host);
  if (!environment("OMP_NUM_THREADS")) omp_set_num_threads(std::max(share, 1));
  return fmt::format(
      "{} thread(s) on {} core(s){}", omp_get_max_threads(), CPU_COUNT(&own),
      CPU_EQUAL(&own, &at_start) ? "" : fmt::format(", where mpirun had left it {}", CPU_COUNT(&at_start)));
}

}  // namespace pptrain
