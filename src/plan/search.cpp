#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/plan/cost_model.hpp"

namespace pptrain {
namespace {

// A stage's cost is its seconds if it fits, and otherwise this and the bytes that it lacks.
constexpr double does_not_fit = 1e15;

// Pinned memory is lost to everything else on the host. A rank takes more only if the job cannot run otherwise.
constexpr int64_t modest_host_bytes = 32 * gibibyte;

struct PricedChoice {
  StageChoice choice;
  double cost;
};
/// By stage.
using Split = std::vector<PricedChoice>;

/// What a stage may use.
struct Budget {
  int64_t device_bytes;
  int64_t host_bytes;
};

int64_t missing_bytes(const CostModel& model, const StageChoice& choice, const Budget& budget) {
  return std::max(model.peak_bytes(choice) - budget.device_bytes, model.host_bytes(choice) - budget.host_bytes);
}

/// The least recomputation that fits the device, or else the one that lacks least. Memory can rise with the first
/// recomputed or offloaded layer, which brings shared buffers. After that it only falls until all layers have
/// that policy, so if no uniform policy fits, nothing does.
void choose_recomputation(const CostModel& model, int layers, const Budget& budget, StageChoice& choice) {
  const auto fits_device = [&](const RecomputeCounts& counts) {
    choice.counts = counts;
    return model.peak_bytes(choice) <= budget.device_bytes;
  };
  const auto missing = [&](const RecomputeCounts& counts) {
    choice.counts = counts;
    return missing_bytes(model, choice, budget);
  };
  const std::vector<RecomputeCounts> uniform = model.uniform_policies(layers, choice.options);
  const auto fitting = std::ranges::find_if(uniform, fits_device);
  if (fitting == uniform.end()) {
    choice.counts = std::ranges::min(uniform, {}, missing);
  } else if (fitting != uniform.begin()) {
    for (RecomputeCounts counts = *(fitting - 1); !fits_device(counts);) counts = counts.more_frugal();
  }
}

PricedChoice best_choice(const CostModel& model, const std::vector<LayerRange>& ranges, const Budget& budget) {
  int layers = 0;
  for (const LayerRange& range : ranges) layers += range.count;
  PricedChoice most_frugal{{}, INFINITY};
  for (StageChoice choice{ranges}; choice.options < std::ssize(model.memory_options()); ++choice.options) {
    choose_recomputation(model, layers, budget, choice);
    const int64_t missing = missing_bytes(model, choice, budget);
    if (missing <= 0) return {choice, model.seconds(choice)};
    if (const double cost = does_not_fit + static_cast<double>(missing); cost < most_frugal.cost)
      most_frugal = {choice, cost};
  }
  return most_frugal;
}

/// Deals the layers out to the stages of one candidate layout, by dynamic programming.
class Splitter {
 public:
  Splitter(const PlanRequest& request, const CostModel& model, int64_t host_bytes)
      : model_(model), layers_(request.model.spec.layer_count()), stages_(model.candidate().stages) {
    for (int stage = 0; stage < stages_; ++stage)
      budgets_.push_back({capacity_of(request, model.candidate(), stage), host_bytes});
    costs_.resize(static_cast<size_t>(stages_) * (layers_ + 1));
  }

  /// The slowest stage sets the pace. Of the splits that share it, this is the most even.
  Split best() {
    const double slowest = cheapest([](double a, double b) { return std::max(a, b); }).first;
    const std::vector<int> counts =
        cheapest([&](double sum, double cost) { return cost > slowest ? INFINITY : sum + cost * cost; }).second;
    std::vector<std::vector<LayerRange>> ranges(stages_);
    for (int chunk = 0, first = 0; chunk < model_.candidate().chunks; ++chunk) {
      for (int stage = 0; stage < stages_; ++stage) {
        ranges[stage].push_back({stage, first, model_.range_sizes(stage, counts[stage])[chunk]});
        first += ranges[stage].back().count;
      }
    }
    Split split;
    for (int stage = 0; stage < stages_; ++stage) split.push_back(best_choice(model_, ranges[stage], budgets_[stage]));
    return split;
  }

 private:
  /// Where a stage's layers lie, after the stages before it have `placed`. With several chunks that also depends on the
  /// later stages, so it is an estimate, and `best` prices the real ranges again.
  std::vector<LayerRange> likely_ranges(int stage, int placed, int count) const {
    const int chunks = model_.candidate().chunks;
    std::vector<LayerRange> ranges;
    for (const int size : model_.range_sizes(stage, count)) {
      const int first = (static_cast<int>(ranges.size()) * layers_ + placed) / chunks;
      ranges.push_back({stage, std::min(first, layers_ - size), size});
    }
    return ranges;
  }

  double cost_of(int stage, int placed, int count) {
    if (model_.all_layers_cost_the_same()) placed = 0;
    std::vector<double>& by_count = costs_[stage * (layers_ + 1) + placed];
    by_count.resize(layers_ + 1, NAN);
    double& cost = by_count[count];
    if (std::isnan(cost)) cost = best_choice(model_, likely_ranges(stage, placed, count), budgets_[stage]).cost;
    return cost;
  }

  /// The least total, and each stage's number of layers.
  template <class Combine>
  std::pair<double, std::vector<int>> cheapest(const Combine& combine) {
    const int least = model_.candidate().chunks;
    // By stages and layers dealt out so far: the total, and the last stage's layers.
    std::vector best(stages_ + 1, std::vector(layers_ + 1, std::pair<double, int>(INFINITY, 0)));
    best[0][0].first = 0;
    for (int stage = 0; stage < stages_; ++stage) {
      const int later = stages_ - 1 - stage;
      for (int placed = 0; placed < layers_; ++placed) {
        if (std::isinf(best[stage][placed].first)) continue;
        for (int count = later == 0 ? layers_ - placed : least; count <= layers_ - placed - later * least; ++count) {
          const double cost = cost_of(stage, placed, count);
          auto& known = best[stage + 1][placed + count];
          known = std::min(known, {combine(best[stage][placed].first, cost), count});
          // More layers than this would only lack more.
          if (cost >= does_not_fit && count >= 2 * divide_up(layers_, stages_)) break;
        }
      }
    }
    std::vector<int> counts(stages_);
    for (int stage = stages_, left = layers_; stage > 0; left -= counts[--stage])
      counts[stage - 1] = best[stage][left].second;
    return {best[stages_][layers_].first, counts};
  }

  const CostModel& model_;
  int layers_;
  int stages_;
  std::vector<Budget> budgets_;
  std::vector<std::vector<double>> costs_;  ///< by stage and first layer, and then by count; NaN until it is needed
};

double slowest_of(const Split& split) { return std::ranges::max(split, {}, &PricedChoice::cost).cost; }

bool hosts_suffice(const PlanRequest& request, const CostModel& model, const Split& split) {
  std::map<std::string, int64_t> left = request.machines.host_bytes;
  const std::vector<int>& ranks = model.candidate().ranks;
  for (size_t place = 0; place < ranks.size(); ++place) {
    const auto host = left.find(request.machines.ranks[ranks[place]].host);
    if (host != left.end() && (host->second -= model.host_bytes(split[place % split.size()].choice)) < 0) return false;
  }
  return true;
}

struct PricedLayout {
  CostModel model;
  Split split;
  double cost;  ///< a step's seconds, if it fits
  bool lacks_host = false;

  /// In the model's order.
  std::vector<RangeCost> range_costs() const {
    std::vector<RangeCost> costs(split.size() * model.candidate().chunks);
    for (size_t stage = 0; stage < split.size(); ++stage) {
      const std::vector<RangeCost> own = model.range_costs(split[stage].choice);
      for (size_t chunk = 0; chunk < own.size(); ++chunk) costs[chunk * split.size() + stage] = own[chunk];
    }
    return costs;
  }
};

/// Early stages offload far more than late ones, so a host's memory is not dealt out evenly: the most that one rank may
/// take falls until the sum fits.
PricedLayout price(const PlanRequest& request, const Layout& candidate, int64_t host_bytes_per_rank) {
  const CostModel model(request, candidate);
  const Split fastest = Splitter(request, model, host_bytes_per_rank).best();
  if (slowest_of(fastest) >= does_not_fit) return {model, fastest, 2 * slowest_of(fastest)};
  for (Split split = fastest; slowest_of(split) < does_not_fit;) {
    if (hosts_suffice(request, model, split)) return {model, split, model.step_seconds(slowest_of(split))};
    int64_t most = 0;
    for (const PricedChoice& stage : split) most = std::max(most, model.host_bytes(stage.choice));
    split = Splitter(request, model, most - most / 8 - 1).best();
  }
  return {model, fastest, does_not_fit, true};
}

/// How much a split does to save memory.
std::tuple<int, int, int> frugality_of(const Split& split) {
  std::tuple<int, int, int> sums;
  for (const auto& [choice, cost] : split) {
    std::get<0>(sums) += choice.options;
    std::get<1>(sums) += choice.counts.offloaded;
    std::get<2>(sums) += choice.counts.recomputed;
  }
  return sums;
}

/// The head's int8 codes take two more bytes a weight. It gets them if that memory is spare, or if they make up for it.
PricedLayout price_with_best_head(const PlanRequest& request, Layout candidate, int64_t host_bytes) {
  PricedLayout exact = price(request, candidate, host_bytes);
  candidate.int8_head = candidate.int8_matmul && request.int8_head != false && HeadCodes::suit(request.model.spec);
  if (!candidate.int8_head || exact.cost >= does_not_fit) return exact;
  PricedLayout in_int8 = price(request, candidate, host_bytes);
  const bool is_wanted =
      request.int8_head == true || in_int8.cost < exact.cost || frugality_of(in_int8.split) <= frugality_of(exact.split);
  return in_int8.cost < does_not_fit && is_wanted ? std::move(in_int8) : std::move(exact);
}

Plan to_plan(const PlanRequest& request, const PricedLayout& chosen) {
  const CostModel& model = chosen.model;
  const std::vector<RangeCost> costs = chosen.range_costs();
  Plan plan{model.candidate(), {}, chosen.cost < does_not_fit, chosen.lacks_host, model.step_seconds(costs)};
  Layout& layout = plan.layout;
  double busy = 0;
  for (int index = 0; index < std::ssize(costs); ++index) {
    const StageChoice& choice = chosen.split[index % layout.stages].choice;
    layout.ranges.push_back(choice.ranges[index / layout.stages]);
    std::ranges::copy(choice.counts_by_range()[index / layout.stages].policies(), std::back_inserter(layout.recompute));
    busy += static_cast<double>(model.micro_batches()) * (costs[index].forward + costs[index].backward);
  }
  for (const PricedChoice& stage : chosen.split)
    layout.memory_options.push_back(model.memory_options()[stage.choice.options]);
  for (const auto& [choice, seconds] : chosen.split) {
    const Arena real = count_stage_memory(request.model, layout, choice.stage()).device;
    expect(real.used() == model.arena_bytes(choice), "the search to count the bytes of the real stage");
    plan.stages.push_back({real.by_purpose(), real.used(), model.peak_bytes(choice),
                           capacity_of(request, layout, choice.stage()), model.host_bytes(choice), seconds});
  }
  plan.idle_share = std::max(0.0, 1 - busy / (layout.stages * plan.step_seconds));
  return plan;
}

/// Interleaving shortens the idle ends of a step, but holds more in flight and needs even ranges. Only the action lists
/// themselves show whether it wins.
PricedLayout with_best_chunks(const PlanRequest& request, const std::vector<PricedLayout>& plain,
                              const PricedLayout& best_plain, int64_t host_bytes) {
  constexpr double least_gain = 1.02;  // for more transfers than the model may know the price of
  std::optional<PricedLayout> best(best_plain);
  double seconds = best_plain.model.step_seconds(best_plain.range_costs()) / least_gain;
  const auto could_win = [&](const PricedLayout& priced) {
    return priced.cost < does_not_fit &&
           static_cast<double>(priced.model.micro_batches()) * slowest_of(priced.split) < seconds;
  };
  for (const PricedLayout& base : plain) {
    for (const Layout& candidate : interleaved_candidates(request, base.model.candidate())) {
      if (!could_win(base)) break;
      const PricedLayout priced = price(request, candidate, host_bytes);
      if (!could_win(priced)) break;
      const double own = priced.model.step_seconds(priced.range_costs());
      if (own < std::exchange(seconds, std::min(seconds, own))) best.emplace(priced);
    }
  }
  return *best;
}

/// std::erase_if would assign layouts, which a cost model does not allow.
template <class Predicate>
void drop_if(std::vector<PricedLayout>& layouts, const Predicate& predicate) {
  std::vector<PricedLayout> others;
  std::ranges::remove_copy_if(layouts, std::back_inserter(others), predicate);
  layouts.swap(others);
}

/// Drops the layouts of some kind, unless the best of them is `least_gain` times as fast as the best other one.
template <class IsOfKind>
void require_gain(std::vector<PricedLayout>& layouts, double least_gain, const IsOfKind& is_of_kind) {
  std::array<double, 2> best{INFINITY, INFINITY};
  for (const PricedLayout& layout : layouts) {
    double& cost = best[is_of_kind(layout) ? 1 : 0];
    cost = std::min(cost, layout.cost);
  }
  if (least_gain * best[1] >= best[0]) drop_if(layouts, is_of_kind);
}

/// int8 costs a little accuracy, and large micro-batches cost memory and padding, so both must earn their place.
void drop_small_gains(const PlanRequest& request, std::vector<PricedLayout>& layouts) {
  const auto is_enlarged = [&](const PricedLayout& layout) {
    return !request.settings.micro_batch_tokens &&
           layout.model.candidate().micro_batch_tokens > traits_of(request.machines.device).micro_batch_tokens;
  };
  const auto is_short_of_memory = [](const PricedChoice& stage) {
    return stage.choice.counts.offloaded > 0 || stage.choice.options > 0;
  };
  drop_if(layouts, [&](const PricedLayout& layout) {
    return is_enlarged(layout) && std::ranges::any_of(layout.split, is_short_of_memory);
  });
  const auto has_int8_head = [](const PricedLayout& layout) { return layout.model.candidate().int8_head; };
  if (request.int8_head == true && std::ranges::any_of(layouts, has_int8_head)) drop_if(layouts, std::not_fn(has_int8_head));
  require_gain(layouts, 1.02, is_enlarged);
  require_gain(layouts, 1.1, [](const PricedLayout& layout) { return layout.model.candidate().int8_matmul; });
}

}  // namespace

Plan find_plan(const PlanRequest& request) {
  for (int64_t host_bytes = modest_host_bytes;; host_bytes = INT64_MAX) {
    std::vector<PricedLayout> plain;
    for (const Layout& candidate : candidate_layouts(request)) plain.push_back(price_with_best_head(request, candidate, host_bytes));
    drop_small_gains(request, plain);
    const PricedLayout& best = *std::ranges::min_element(plain, {}, &PricedLayout::cost);
    if (best.cost < does_not_fit) return to_plan(request, with_best_chunks(request, plain, best, host_bytes));
    if (host_bytes == INT64_MAX) return to_plan(request, best);
  }
}

Plan make_plan(const PlanRequest& request) {
  Plan plan = find_plan(request);
  if (!plan.fits) refuse_plan(plan, remedies_for(request));
  return plan;
}

}  // namespace pptrain
