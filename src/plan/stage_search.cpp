#include "stage_search.hpp"

#include <algorithm>
#include <cmath>

namespace pptrain {
namespace {

int64_t missing_bytes(const CostModel& model, const StageChoice& choice, const Budget& budget) {
  return std::max(model.peak_bytes(choice) - budget.device_bytes, model.host_bytes(choice) - budget.host.bytes);
}

/// The least recomputation that fits the device, or else the one that lacks least. Memory can rise with the first
/// recomputed or offloaded layer, which brings shared buffers. After that it only falls until all layers have
/// that policy, so if no uniform policy fits, nothing does.
void choose_recomputation(const CostModel& model, const Budget& budget, StageChoice& choice) {
  const auto fits_device = [&](const RecomputeCounts& counts) {
    choice.counts = counts;
    return model.peak_bytes(choice) <= budget.device_bytes;
  };
  const auto missing = [&](const RecomputeCounts& counts) {
    choice.counts = counts;
    return missing_bytes(model, choice, budget);
  };
  const std::vector<RecomputeCounts> uniform = model.uniform_policies(choice.layer_count(), choice.options);
  const auto fitting = std::ranges::find_if(uniform, fits_device);
  if (fitting == uniform.end()) {
    choice.counts = std::ranges::min(uniform, {}, missing);
  } else if (fitting != uniform.begin()) {
    for (RecomputeCounts counts = *(fitting - 1); !fits_device(counts);) counts = counts.more_frugal();
  }
}

PricedChoice priced(const CostModel& model, const Budget& budget, StageChoice choice) {
  choose_recomputation(model, budget, choice);
  const int64_t missing = missing_bytes(model, choice, budget);
  return {choice, missing <= 0 ? model.seconds(choice) : does_not_fit + static_cast<double>(missing)};
}

/// The fewest streamed layers with which the most frugal recomputation fits the device, or else all.
int fewest_streamed(const CostModel& model, const Budget& budget, StageChoice choice) {
  choice.counts = model.uniform_policies(choice.layer_count(), choice.options).back();
  int too_few = 0;
  int enough = choice.layer_count();
  while (enough - too_few > 1) {
    choice.streamed = (too_few + enough) / 2;
    (model.peak_bytes(choice) <= budget.device_bytes ? enough : too_few) = choice.streamed;
  }
  return enough;
}

/// A hidden copy costs less time than the slower memory options do, so each of those is weighed against more streaming.
PricedChoice best_streamed_choice(const CostModel& model, const std::vector<LayerRange>& ranges, const Budget& budget) {
  constexpr double least_gain = 1.01;  // for which more layers are streamed
  std::vector<PricedChoice> choices;
  for (StageChoice choice{ranges}; choice.options < std::ssize(model.memory_options()); ++choice.options) {
    choice.streamed = fewest_streamed(model, budget, choice);
    choices.push_back(priced(model, budget, choice));
  }
  PricedChoice fastest = std::ranges::min(choices, {}, &PricedChoice::cost);
  if (fastest.cost >= does_not_fit) return fastest;
  std::erase_if(choices, [&](const PricedChoice& other) { return other.cost > least_gain * fastest.cost; });
  return std::ranges::min(choices, {}, [](const PricedChoice& other) { return other.choice.streamed; });
}

}  // namespace

PricedChoice best_choice(const CostModel& model, const std::vector<LayerRange>& ranges, const Budget& budget) {
  StageChoice choice{ranges};
  if (budget.host.streaming == Streaming::all) choice.streamed = choice.layer_count();
  PricedChoice most_frugal{{}, INFINITY};
  for (; choice.options < std::ssize(model.memory_options()); ++choice.options) {
    PricedChoice own = priced(model, budget, choice);
    if (own.cost < does_not_fit) return own;
    if (own.cost < most_frugal.cost) most_frugal = own;
  }
  if (budget.host.streaming != Streaming::as_needed) return most_frugal;
  PricedChoice streamed = best_streamed_choice(model, ranges, budget);
  return streamed.cost < most_frugal.cost ? streamed : most_frugal;
}

}  // namespace pptrain
