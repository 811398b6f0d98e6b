#include "pptrain/plan/cost_model.hpp"

namespace pptrain {

RecomputeCounts RecomputeCounts::more_frugal() const {
  if (kept > 0) return {kept - 1, recomputed + 1, offloaded};
  return {kept, recomputed - 1, offloaded + 1};
}

std::vector<RecomputePolicy> RecomputeCounts::policies() const {
  // Offloaded layers come early, so that the backward pass has work to do while their inputs return. But a range's
  // first input stays in its receive buffer.
  std::vector policies(offloaded, RecomputePolicy::offload);
  policies.insert(policies.end(), recomputed, RecomputePolicy::recompute);
  policies.insert(policies.end(), kept, RecomputePolicy::keep);
  std::swap(policies.front(), policies[offloaded]);
  return policies;
}

std::vector<RecomputeCounts> StageChoice::counts_by_range() const {
  RecomputeCounts left = counts;
  std::vector<RecomputeCounts> by_range;
  for (const LayerRange& range : ranges) {
    RecomputeCounts& own = by_range.emplace_back();
    int unfilled = range.count;
    for (const auto policy :
         {&RecomputeCounts::offloaded, &RecomputeCounts::recomputed, &RecomputeCounts::kept}) {
      own.*policy = std::min(left.*policy, policy == &RecomputeCounts::offloaded ? unfilled - 1 : unfilled);
      left.*policy -= own.*policy;
      unfilled -= own.*policy;
    }
  }
  return by_range;
}

}  // namespace pptrain
