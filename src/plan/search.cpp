#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/schedule/sweep_schedule.hpp"
#include "stage_search.hpp"

namespace pptrain {
namespace {

// Pinned memory is lost to everything else on the host. A rank takes more only if the job cannot run otherwise.
constexpr int64_t modest_host_bytes = 32 * gibibyte;

/// By stage.
using Split = std::vector<PricedChoice>;

/// Deals the layers out to the stages of one candidate layout, by dynamic programming.
class Splitter {
 public:
  Splitter(const PlanRequest& request, const CostModel& model, const HostBudget& host)
      : model_(model), layers_(request.model.spec.layer_count()), stages_(model.candidate().stages) {
    for (int stage = 0; stage < stages_; ++stage)
      budgets_.push_back({capacity_of(request, model.candidate(), stage), host});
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
PricedLayout price(const PlanRequest& request, const Layout& candidate, const HostBudget& host) {
  const CostModel model(request, candidate);
  const Split fastest = Splitter(request, model, host).best();
  if (slowest_of(fastest) >= does_not_fit) return {model, fastest, 2 * slowest_of(fastest)};
  for (Split split = fastest; slowest_of(split) < does_not_fit;) {
    if (hosts_suffice(request, model, split)) return {model, split, model.step_seconds(slowest_of(split))};
    int64_t most = 0;
    for (const PricedChoice& stage : split) most = std::max(most, model.host_bytes(stage.choice));
    split = Splitter(request, model, {most - most / 8 - 1, host.streaming}).best();
  }
  return {model, fastest, does_not_fit, true};
}

/// How much a split does to save memory, from the last resort to the first.
std::array<int, 4> frugality_of(const Split& split) {
  std::array<int, 4> sums{};
  for (const auto& [choice, cost] : split) {
    const std::array own{choice.streamed, choice.options, choice.counts.offloaded, choice.counts.recomputed};
    std::ranges::transform(sums, own, sums.begin(), std::plus());
  }
  return sums;
}

/// The head's int8 codes take two more bytes a weight. It gets them if that memory is spare, or if they make up for it.
PricedLayout price_with_best_head(const PlanRequest& request, Layout candidate, const HostBudget& host) {
  PricedLayout exact = price(request, candidate, host);
  candidate.int8_head = candidate.int8_matmul && request.int8_head != false && HeadCodes::suit(request.model.spec);
  if (!candidate.int8_head || exact.cost >= does_not_fit) return exact;
  PricedLayout in_int8 = price(request, candidate, host);
  const bool is_wanted = request.int8_head == true ||
                         (in_int8.cost < exact.cost && host.streaming != Streaming::as_needed) ||
                         frugality_of(in_int8.split) <= frugality_of(exact.split);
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
  PricedLayout if_resident = chosen;
  for (auto& [choice, seconds] : if_resident.split) {
    layout.memory_options.push_back(model.memory_options()[choice.options]);
    for (const int layer : choice.streamed_layers()) layout.streamed_layers.insert(layer);
    choice.streamed = 0;
  }
  plan.streaming = {request.settings.host_link_rate, model.step_seconds(if_resident.range_costs()) / plan.step_seconds};
  for (const auto& [choice, seconds] : chosen.split) {
    const Arena real = count_stage_memory(request.model, layout, choice.stage()).device;
    expect(real.used() == model.arena_bytes(choice), "the search to count the bytes of the real stage");
    plan.stages.push_back({real.by_purpose(), real.used(), model.peak_bytes(choice),
                           capacity_of(request, layout, choice.stage()), model.host_bytes(choice),
                           model.streamed_bytes(choice), seconds});
  }
  plan.stagger = stagger_for(costs);
  plan.idle_share = std::max(0.0, 1 - busy / (layout.stages * plan.step_seconds));
  return plan;
}

/// Interleaving shortens the idle ends of a step, but holds more in flight and needs even ranges. Only the action lists
/// themselves show whether it wins.
PricedLayout with_best_chunks(const PlanRequest& request, const std::vector<PricedLayout>& plain,
                              const PricedLayout& best_plain, const HostBudget& host) {
  if (host.streaming != Streaming::none) return best_plain;  // each chunk would begin by waiting for its weights
  constexpr double least_gain = 1.02;                        // for more transfers than the model may know the price of
  std::optional<PricedLayout> best(best_plain);
  double seconds = best_plain.model.step_seconds(best_plain.range_costs()) / least_gain;
  const auto could_win = [&](const PricedLayout& priced) {
    return priced.cost < does_not_fit &&
           static_cast<double>(priced.model.micro_batches()) * slowest_of(priced.split) < seconds;
  };
  for (const PricedLayout& base : plain) {
    for (const Layout& candidate : interleaved_candidates(request, base.model.candidate())) {
      if (!could_win(base)) break;
      const PricedLayout priced = price(request, candidate, host);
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

/// Larger micro-batches hide the copies better, but push more layers to the host. So take the smallest that comes
/// close.
void drop_needless_streaming(std::vector<PricedLayout>& layouts) {
  constexpr double close = 1.05;
  const double best = std::ranges::min_element(layouts, {}, &PricedLayout::cost)->cost;
  if (best >= does_not_fit) return;
  int64_t enough = INT64_MAX;
  for (const PricedLayout& layout : layouts) {
    if (layout.cost <= close * best) enough = std::min(enough, layout.model.candidate().token_capacity);
  }
  drop_if(layouts, [&](const PricedLayout& layout) { return layout.model.candidate().token_capacity > enough; });
}

/// int8 costs a little accuracy, and large micro-batches cost memory and padding, so both must earn their place.
void drop_small_gains(const PlanRequest& request, Streaming streaming, std::vector<PricedLayout>& layouts) {
  const auto is_enlarged = [&](const PricedLayout& layout) {
    return !request.settings.micro_batch_tokens &&
           layout.model.candidate().micro_batch_tokens > traits_of(request.machines.device).micro_batch_tokens;
  };
  const auto is_short_of_memory = [](const PricedChoice& stage) {
    return stage.choice.counts.offloaded > 0 || stage.choice.options > 0;
  };
  // Where weights are streamed, it takes large micro-batches to hide the copies.
  drop_if(layouts, [&](const PricedLayout& layout) {
    return streaming == Streaming::none && is_enlarged(layout) && std::ranges::any_of(layout.split, is_short_of_memory);
  });
  const auto has_int8_head = [](const PricedLayout& layout) { return layout.model.candidate().int8_head; };
  if (request.int8_head == true && std::ranges::any_of(layouts, has_int8_head))
    drop_if(layouts, std::not_fn(has_int8_head));
  require_gain(layouts, 1.02, is_enlarged);
  require_gain(layouts, 1.1, [](const PricedLayout& layout) { return layout.model.candidate().int8_matmul; });
  if (streaming == Streaming::as_needed) drop_needless_streaming(layouts);
}

/// Each is tried only if the job does not fit with those before it.
std::vector<HostBudget> host_budgets(const PlanRequest& request) {
  const std::optional<bool> streams = request.settings.offload_weights;
  if (streams == true) return {{INT64_MAX, Streaming::all}};
  std::vector<HostBudget> budgets{{modest_host_bytes, Streaming::none}, {INT64_MAX, Streaming::none}};
  if (!streams && request.machines.device == DeviceKind::cuda) budgets.push_back({INT64_MAX, Streaming::as_needed});
  return budgets;
}

std::vector<PricedLayout> plain_layouts(const PlanRequest& request, const HostBudget& host) {
  const std::vector<Layout> candidates = candidate_layouts(request);
  std::vector<PricedLayout> layouts;
  for (const Layout& candidate : candidates) {
    // Each replica would stream layers of its own.
    if (host.streaming == Streaming::as_needed && candidate.stages < candidates.back().stages) continue;
    layouts.push_back(price_with_best_head(request, candidate, host));
  }
  drop_small_gains(request, host.streaming, layouts);
  return layouts;
}

}  // namespace

Plan find_plan(const PlanRequest& request) {
  std::optional<PricedLayout> nearest_miss;
  for (const HostBudget& host : host_budgets(request)) {
    const std::vector<PricedLayout> plain = plain_layouts(request, host);
    const PricedLayout& best = *std::ranges::min_element(plain, {}, &PricedLayout::cost);
    if (best.cost < does_not_fit) return to_plan(request, with_best_chunks(request, plain, best, host));
    if (!nearest_miss || best.cost < nearest_miss->cost) nearest_miss.emplace(best);
  }
  return to_plan(request, nearest_miss.value());
}

Plan make_plan(const PlanRequest& request) {
  Plan plan = find_plan(request);
  if (!plan.fits) refuse_plan(plan, remedies_for(request));
  return plan;
}

}  // namespace pptrain
