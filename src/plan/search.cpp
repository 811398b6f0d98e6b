#include <algorithm>
#include <numeric>

#include "pptrain/base/error.hpp"
#include "pptrain/pipeline/stage_memory.hpp"
#include "pptrain/plan/stage_model.hpp"

namespace pptrain {
namespace {

// A stage's cost is its seconds if it fits, and otherwise this and the bytes that it lacks.
constexpr double does_not_fit = 1e15;

// Pinned memory is lost to everything else on the host. A rank takes more only if the job cannot run otherwise.
constexpr int64_t modest_host_bytes = 32 * gibibyte;

struct Option {
  StageChoice choice;
  double cost;
};

/// What a stage may use.
struct Budget {
  int64_t device_bytes;
  int64_t host_bytes;
  Speed speed;
};

int64_t missing_bytes(const StageModel& model, int stage, const StageChoice& choice, const Budget& budget) {
  return std::max(model.peak_bytes(stage, choice) - budget.device_bytes,
                  model.host_bytes(stage, choice) - budget.host_bytes);
}

/// The first rung that fits, or else the one that lacks least. Memory does not fall with every rung, since the first
/// recomputed or offloaded layer also brings shared buffers.
StageChoice best_rung(const StageModel& model, int stage, int layers, int memory_options, const Budget& budget) {
  const auto [first, last] = model.rungs(layers, memory_options);
  const auto fits_device = [&](int rung) {
    return model.peak_bytes(stage, {layers, rung, memory_options}) <= budget.device_bytes;
  };
  const auto missing = [&](int rung) { return missing_bytes(model, stage, {layers, rung, memory_options}, budget); };
  // Between the turns of the ladder device memory only falls, so if none of those fits, no rung does.
  const std::array turns{first, std::clamp(layers, first, last), std::clamp(2 * layers, first, last), last};
  if (std::ranges::none_of(turns, fits_device)) return {layers, std::ranges::min(turns, {}, missing), memory_options};
  int rung = first;
  while (!fits_device(rung)) ++rung;
  return {layers, rung, memory_options};
}

Option best_option(const StageModel& model, int stage, int layers, const Budget& budget) {
  Option most_frugal{{}, INFINITY};
  for (int memory_options = 0; layers >= model.frame().chunks && memory_options < std::ssize(model.memory_options());
       ++memory_options) {
    const StageChoice choice = best_rung(model, stage, layers, memory_options, budget);
    const int64_t missing = missing_bytes(model, stage, choice, budget);
    if (missing <= 0) return {choice, model.seconds(stage, choice, budget.speed)};
    if (const double cost = does_not_fit + static_cast<double>(missing); cost < most_frugal.cost)
      most_frugal = {choice, cost};
  }
  return most_frugal;
}

/// options[stage][n - 1] is for n layers. Finds the split with the least total, by dynamic programming.
template <class Combine>
std::vector<Option> cheapest_split(const std::vector<std::vector<Option>>& options, int layers,
                                   const Combine& combine) {
  const int stages = static_cast<int>(options.size());
  std::vector<std::vector<std::pair<double, int>>> best(stages + 1,
                                                        std::vector(layers + 1, std::pair<double, int>(INFINITY, 0)));
  best[0][0].first = 0;
  for (int stage = 0; stage < stages; ++stage) {
    for (int placed = stage; placed < layers; ++placed) {
      for (int count = 1; count <= std::min<int>(std::ssize(options[stage]), layers - placed); ++count) {
        const std::pair total(combine(best[stage][placed].first, options[stage][count - 1].cost), count);
        best[stage + 1][placed + count] = std::min(best[stage + 1][placed + count], total);
      }
    }
  }
  std::vector<Option> split(stages);
  for (int stage = stages; stage > 0; layers -= split[--stage].choice.layers) {
    split[stage - 1] = options[stage - 1][best[stage][layers].second - 1];
  }
  return split;
}

double slowest_of(const std::vector<Option>& split) { return std::ranges::max(split, {}, &Option::cost).cost; }

/// The slowest stage sets the pace. Of the splits that share it, this is the most even.
std::vector<Option> split_layers(const PlanRequest& request, const StageModel& model, int64_t host_bytes) {
  const Layout& frame = model.frame();
  const int layers = request.model.spec.layers;
  std::vector<std::vector<Option>> options(frame.stages);
  for (int stage = 0; stage < frame.stages; ++stage) {
    const Budget budget{capacity_of(request, frame, stage), host_bytes, speed_of(request, frame, stage)};
    for (int count = 1; count <= layers - frame.stages + 1; ++count) {
      options[stage].push_back(best_option(model, stage, count, budget));
      // More layers than this would only lack more.
      if (options[stage].back().cost >= does_not_fit && count >= 2 * divide_up(layers, frame.stages)) break;
    }
  }
  const double slowest = slowest_of(cheapest_split(options, layers, [](double a, double b) { return std::max(a, b); }));
  return cheapest_split(options, layers,
                        [&](double sum, double cost) { return cost > slowest ? INFINITY : sum + cost * cost; });
}

bool hosts_suffice(const PlanRequest& request, const StageModel& model, const std::vector<Option>& split) {
  std::map<std::string, int64_t> left = request.machines.host_bytes;
  for (size_t place = 0; place < model.frame().ranks.size(); ++place) {
    const int stage = static_cast<int>(place % split.size());
    const auto host = left.find(request.machines.ranks[model.frame().ranks[place]].host);
    if (host != left.end() && (host->second -= model.host_bytes(stage, split[stage].choice)) < 0) return false;
  }
  return true;
}

struct Candidate {
  StageModel model;
  std::vector<Option> split;
  double cost;  ///< a step's seconds, if it fits
  bool lacks_host = false;
};

/// Early stages offload far more than late ones, so a host's memory is not dealt out evenly: the most that one rank may
/// take falls until the sum fits.
Candidate evaluate(const PlanRequest& request, const Layout& frame, int64_t host_bytes_per_rank) {
  const StageModel model(request, frame);
  const std::vector<Option> fastest = split_layers(request, model, host_bytes_per_rank);
  if (slowest_of(fastest) >= does_not_fit) return {model, fastest, 2 * slowest_of(fastest)};
  for (std::vector<Option> split = fastest; slowest_of(split) < does_not_fit;) {
    if (hosts_suffice(request, model, split)) return {model, split, model.step_seconds(slowest_of(split))};
    int64_t most = 0;
    for (int stage = 0; stage < frame.stages; ++stage)
      most = std::max(most, model.host_bytes(stage, split[stage].choice));
    split = split_layers(request, model, most - most / 8 - 1);
  }
  return {model, fastest, does_not_fit, true};
}

/// In the model's order.
std::vector<RangeCost> costs_of(const PlanRequest& request, const Candidate& candidate) {
  const Layout& frame = candidate.model.frame();
  std::vector<RangeCost> costs(static_cast<size_t>(frame.stages) * frame.chunks);
  for (int stage = 0; stage < frame.stages; ++stage) {
    const StageChoice& choice = candidate.split[stage].choice;
    for (const RangeChoice& range : candidate.model.ranges(stage, choice))
      costs[range.index] = candidate.model.cost(range, choice.memory_options, speed_of(request, frame, stage));
  }
  return costs;
}

Plan to_plan(const PlanRequest& request, const Candidate& chosen) {
  const StageModel& model = chosen.model;
  const std::vector<RangeCost> costs = costs_of(request, chosen);
  Plan plan{model.frame(), {}, chosen.cost < does_not_fit, chosen.lacks_host, model.step_seconds(costs)};
  Layout& layout = plan.layout;
  double busy = 0;
  for (int index = 0; index < std::ssize(costs); ++index) {
    const int stage = index % layout.stages;
    const RangeChoice range = model.ranges(stage, chosen.split[stage].choice)[index / layout.stages];
    layout.ranges.push_back({stage, static_cast<int>(layout.recompute.size()), range.layers});
    std::ranges::copy(range.recompute(), std::back_inserter(layout.recompute));
    busy += static_cast<double>(model.micro_batches()) * (costs[index].forward + costs[index].backward);
  }
  for (const Option& option : chosen.split)
    layout.memory_options.push_back(model.memory_options()[option.choice.memory_options]);
  for (int stage = 0; stage < layout.stages; ++stage) {
    const auto& [choice, seconds] = chosen.split[stage];
    const Arena real = count_stage_memory(request.model, layout, stage).device;
    expect(real.used() == model.arena_bytes(stage, choice), "the search to count the bytes of the real stage");
    plan.stages.push_back({real.by_purpose(), real.used(), model.peak_bytes(stage, choice),
                           capacity_of(request, layout, stage), model.host_bytes(stage, choice), seconds});
  }
  plan.idle_share = 1 - busy / (layout.stages * plan.step_seconds);
  return plan;
}

/// Interleaving shortens the idle ends of a step, but holds more in flight and needs even ranges. Only the action lists
/// themselves show whether it wins.
Candidate with_best_chunks(const PlanRequest& request, const std::vector<Candidate>& plain, const Candidate& best_plain,
                           int64_t host_bytes) {
  constexpr double least_gain = 1.02;  // for more transfers than the model may know the price of
  std::optional<Candidate> best(best_plain);
  double seconds = best_plain.model.step_seconds(costs_of(request, best_plain)) / least_gain;
  const auto could_win = [&](const Candidate& candidate) {
    return candidate.cost < does_not_fit &&
           static_cast<double>(candidate.model.micro_batches()) * slowest_of(candidate.split) < seconds;
  };
  for (const Candidate& base : plain) {
    for (const Layout& frame : interleaved_frames(request, base.model.frame())) {
      if (!could_win(base)) break;
      const Candidate candidate = evaluate(request, frame, host_bytes);
      if (!could_win(candidate)) break;
      const double own = candidate.model.step_seconds(costs_of(request, candidate));
      if (own < std::exchange(seconds, std::min(seconds, own))) best.emplace(candidate);
    }
  }
  return *best;
}

}  // namespace

Plan find_plan(const PlanRequest& request) {
  for (int64_t host_bytes = modest_host_bytes;; host_bytes = INT64_MAX) {
    std::vector<Candidate> candidates;
    for (const Layout& frame : candidate_frames(request)) candidates.push_back(evaluate(request, frame, host_bytes));
    const Candidate& best = *std::ranges::min_element(candidates, {}, &Candidate::cost);
    if (best.cost < does_not_fit) return to_plan(request, with_best_chunks(request, candidates, best, host_bytes));
    if (host_bytes == INT64_MAX) return to_plan(request, best);
  }
}

Plan make_plan(const PlanRequest& request) {
  Plan plan = find_plan(request);
  if (!plan.fits) refuse_plan(plan, remedies_for(request));
  return plan;
}

}  // namespace pptrain
