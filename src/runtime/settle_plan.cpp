#include "capacities.hpp"
#include "links.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {
namespace {

/// What the links hold beyond the reserve is kept from the planner, and then counted in each stage's peak.
Plan plan_beside_links(const World& world, PlanRequest request, const Device& device) {
  std::vector<int64_t> excess;
  for (const std::string& bytes : world.all_gather(std::to_string(beyond_reserve(device.link_bytes))))
    excess.push_back(std::stoll(bytes));

  std::vector<int64_t>& limits = request.settings.memory_limits;
  if (limits.size() == 1) limits.assign(excess.size(), int64_t{limits[0]});
  for (size_t rank = 0; rank < excess.size(); ++rank) {
    request.machines.ranks[rank].capacity_bytes -= excess[rank];
    if (limits.size() == excess.size()) limits[rank] -= excess[rank];
  }
  Plan plan = make_plan(request);

  std::vector<int64_t> of_stage(plan.stages.size());
  for (int rank = 0; rank < world.size(); ++rank) {
    int64_t& most = of_stage[plan.layout.stage_of(rank)];
    most = std::max(most, excess[rank]);
  }
  for (size_t stage = 0; stage < of_stage.size(); ++stage) {
    plan.stages[stage].peak_bytes += of_stage[stage];
    plan.stages[stage].capacity_bytes += of_stage[stage];
  }
  return plan;
}

}  // namespace

Plan settle_plan(World& world, PlanRequest request, Device& device) {
  Plan plan = plan_beside_links(world, request, device);
  if (plan.layout.replicas > 1) {
    // The replicas' links depend on the plan. So open them now, and plan the same stages again in the memory left.
    count_link_memory(world, device, [&] { join_replicas(world, request.settings, plan.layout, device); });
    request.settings.stages = plan.layout.stages;
    plan = plan_beside_links(world, request, device);
  }
  if (world.is_root()) log_line(plan.summary());
  return plan;
}

}  // namespace pptrain
