#include "links.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/diagnose/device.hpp"

namespace pptrain {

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

}  // namespace pptrain
