#include <algorithm>
#include <numeric>

#include "pptrain/core/error.hpp"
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

/// The first rung that fits. Memory does not fall with every rung, since the first recomputed or offloaded layer also
/// brings shared buffers.
std::optional<StageChoice> first_fit(const StageModel& model, int stage, int layers, int economy, const Budget& budget,
                                     int64_t& least_missing, StageChoice& most_frugal) {
  const auto [first, last] = model.rungs(layers, economy);
  const auto missing = [&](const StageChoice& choice) {
    return std::max(model.peak_bytes(stage, choice) - budget.device_bytes,
                    model.host_bytes(stage, choice) - budget.host_bytes);
  };
  // Between the turns of the ladder device memory only falls, so if none of those fits, no rung does.
  bool reachable = false;
  for (const int rung : {first, std::clamp(layers, first, last), std::clamp(2 * layers, first, last), last}) {
    const StageChoice choice{layers, rung, economy};
    reachable = reachable || model.peak_bytes(stage, choice) <= budget.device_bytes;
    if (missing(choice) < least_missing) std::tie(least_missing, most_frugal) = std::pair(missing(choice), choice);
  }
  for (int rung = first; reachable && rung <= last; ++rung) {
    const StageChoice choice{layers, rung, economy};
    if (model.peak_bytes(stage, choice) <= budget.device_bytes)
      return missing(choice) <= 0 ? std::optional(choice) : std::nullopt;
  }
  return std::nullopt;
}

Option best_option(const StageModel& model, int stage, int layers, const Budget& budget) {
  int64_t missing = INT64_MAX;
  StageChoice most_frugal;
  for (int economy = 0; economy < std::ssize(model.economies()); ++economy) {
    if (const auto choice = first_fit(model, stage, layers, economy, budget, missing, most_frugal)) {
      return {*choice, model.seconds(stage, *choice, budget.speed)};
    }
  }
  return {most_frugal, does_not_fit + static_cast<double>(missing)};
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

Plan to_plan(const PlanRequest& request, const Candidate& chosen) {
  const StageModel& model = chosen.model;
  Plan plan{model.frame(), {}, chosen.cost < does_not_fit, chosen.lacks_host, chosen.cost};
  Layout& layout = plan.layout;
  for (const auto& [choice, cost] : chosen.split) {
    layout.ranges.push_back(
        {static_cast<int>(layout.ranges.size()), static_cast<int>(layout.retention.size()), choice.layers});
    std::ranges::copy(choice.retention(), std::back_inserter(layout.retention));
    layout.economies.push_back(model.economies()[choice.economy]);
  }
  double busy = 0;
  for (int stage = 0; stage < layout.stages; ++stage) {
    const StageChoice& choice = chosen.split[stage].choice;
    const Arena real = count_stage_memory(request.model, layout, stage).device;
    expect(real.used() == model.arena_bytes(stage, choice), "the search to count the bytes of the real stage");
    plan.stages.push_back({real.by_purpose(), real.used(), model.peak_bytes(stage, choice),
                           capacity_of(request, layout, stage), model.host_bytes(stage, choice)});
    busy += static_cast<double>(model.micro_batches()) * chosen.split[stage].cost;
  }
  plan.idle_share = 1 - busy / (layout.stages * plan.step_seconds);
  return plan;
}

}  // namespace

Plan find_plan(const PlanRequest& request) {
  std::optional<Candidate> best;
  for (const int64_t host_bytes : {modest_host_bytes, INT64_MAX}) {
    if (best && best->cost < does_not_fit) break;
    best.reset();
    for (const Layout& frame : candidate_frames(request)) {
      Candidate candidate = evaluate(request, frame, host_bytes);
      if (!best || candidate.cost < best->cost) best.emplace(std::move(candidate));
    }
  }
  return to_plan(request, *best);
}

Plan make_plan(const PlanRequest& request) {
  Plan plan = find_plan(request);
  if (!plan.fits) refuse_plan(plan, remedies_for(request));
  return plan;
}

}  // namespace pptrain
