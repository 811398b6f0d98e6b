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

int StageChoice::layer_count() const {
  int layers = 0;
  for (const LayerRange& range : ranges) layers += range.count;
  return layers;
}

std::vector<int> StageChoice::streamed_layers() const {
  std::vector<int> layers;
  const int all = layer_count();
  auto range = ranges.begin();
  for (int before = 0; std::ssize(layers) < streamed;) {
    const int place = static_cast<int>(layers.size()) * all / streamed;
    while (place >= before + range->count) before += (range++)->count;
    layers.push_back(range->first + place - before);
  }
  return layers;
}

std::vector<RecomputeCounts> StageChoice::counts_by_range() const {
  RecomputeCounts left = counts;
  std::vector<RecomputeCounts> by_range;
  for (const LayerRange& range : ranges) {
    RecomputeCounts& own = by_range.emplace_back();
    int unfilled = range.count;
    for (const auto policy : {&RecomputeCounts::offloaded, &RecomputeCounts::recomputed, &RecomputeCounts::kept}) {
      own.*policy = std::min(left.*policy, policy == &RecomputeCounts::offloaded ? unfilled - 1 : unfilled);
      left.*policy -= own.*policy;
      unfilled -= own.*policy;
    }
  }
  return by_range;
}

}  // namespace pptrain
