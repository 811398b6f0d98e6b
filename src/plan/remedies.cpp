#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {
namespace {

/// With the smallest micro-batch, unless the user chose one, since only fitting matters.
bool fits_with(PlanRequest request, const std::function<void(PlanRequest&)>& change) {
  change(request);

  if (!request.settings.micro_batch_tokens) request.settings.micro_batch_tokens = request.workload.longest_example;
  request.settings.chunks = request.settings.chunks.value_or(1);
  return find_plan(request).fits;
}

/// The value nearest to `failing` for which `works`, if it does for `farthest`.
std::optional<int64_t> nearest(int64_t failing, int64_t farthest, const std::function<bool(int64_t)>& works) {
  if (failing == farthest || !works(farthest)) return std::nullopt;
  while (std::abs(farthest - failing) > 1) {
    const int64_t middle = (farthest + failing) / 2;
    (works(middle) ? farthest : failing) = middle;
  }
  return farthest;
}

void add_cards(PlanRequest& request, int64_t total) {
  request.machines.ranks.resize(total, request.machines.ranks.back());
  std::vector<int64_t>& limits = request.settings.memory_limits;
  if (limits.size() > 1) limits.resize(total, limits.back());
  request.settings.stages.reset();
  request.settings.chunks.reset();
}

void shorten(PlanRequest& request, int64_t length) {
  request.workload.longest_example = length;
  request.workload.mean_example = std::min(request.workload.mean_example, length);
}

void limit_rank(ModelSetup& model, int rank) {
  model.adapter.rank = rank;
  for (AdapterSpec& adapter : model.sweep) adapter.rank = std::min(adapter.rank, rank);
}

void keep_first_runs(ModelSetup& model, int64_t count) {
  const std::vector<AdapterSpec> all = std::exchange(model.sweep, {});
  for (const AdapterSpec& adapter : std::span(all).first(count)) model.add_to_sweep(adapter);
}

void leave_to_planner(PlanRequest& request) {
  HardwareSettings automatic = config_from_overrides({}).hardware;
  automatic.memory_limits = request.settings.memory_limits;
  request.settings = automatic;
}

}  // namespace

std::vector<std::string> remedies_for(const PlanRequest& request) {
  std::vector<std::string> remedies;
  const auto offer = [&](const char* text, const std::function<void(PlanRequest&)>& change) {
    if (fits_with(request, change)) remedies.emplace_back(text);
  };
  offer("leave the layout under [hardware] on \"auto\"", leave_to_planner);
  offer("remove hardware.memory_limit", [](PlanRequest& r) { r.settings.memory_limits.clear(); });
  offer("set model.matmul = \"exact\" (for a new run)", [](PlanRequest& r) { r.int8_matmul = false; });
  offer("use hosts with more memory", [](PlanRequest& r) { r.machines.host_bytes.clear(); });
  offer("set model.quantization = \"nf4\"", [](PlanRequest& r) {
    try {
      r.model.spec = quantized(r.model.spec, Quantization::nf4);
    } catch (const Refusal&) {  // then it is no remedy
    }
  });

  constexpr int64_t length_step = 128;
  const auto steps = nearest(divide_up(request.workload.longest_example, length_step), 1, [&](int64_t count) {
    return fits_with(request, [&](PlanRequest& r) { shorten(r, count * length_step); });
  });
  if (steps) remedies.push_back(fmt::format("set train.max_length = {}", *steps * length_step));
  const auto eights = nearest(request.model.adapter.stored_rank() / 8, 1, [&](int64_t count) {
    return fits_with(request, [&](PlanRequest& r) { limit_rank(r.model, static_cast<int>(8 * count)); });
  });
  if (eights) remedies.push_back(fmt::format("set lora.rank = {}", 8 * *eights));
  const auto runs = nearest(std::ssize(request.model.adapters()), 1, [&](int64_t count) {
    return fits_with(request, [&](PlanRequest& r) { keep_first_runs(r.model, count); });
  });
  if (runs) remedies.push_back(fmt::format("keep only the first {} [[sweep]] table(s)", *runs));

  // Deep pipelines hold more in flight, so more cards do not always help, and the counts are tried in order.
  const int64_t ranks = std::ssize(request.machines.ranks);
  const int64_t most = request.machines.device == DeviceKind::cuda ? request.model.spec.layer_count() : 0;
  for (int64_t total = ranks + 1; total <= most; total += 1 + total / 8) {
    if (!fits_with(request, [&](PlanRequest& r) { add_cards(r, total); })) continue;
    remedies.push_back(fmt::format("add {} more GPU(s) like the last", total - ranks));
    break;
  }
  return remedies;
}

void refuse_plan(const Plan& plan, const std::vector<std::string>& remedies) {
  const auto fullest = std::ranges::max_element(plan.stages, {}, [&](const StagePlan& stage) {
    return plan.lacks_host ? stage.host_bytes : stage.peak_bytes - stage.capacity_bytes;
  });
  const auto stage = fullest - plan.stages.begin();
  const std::string cause =
      plan.lacks_host
          ? fmt::format("the hosts have too little memory; stage {} alone needs {} there", stage,
                        format_bytes(fullest->host_bytes))
          : fmt::format("at its most frugal, stage {} needs {} for {} layers and has {}", stage,
                        format_bytes(fullest->peak_bytes), plan.layout.layers_of(static_cast<int>(stage)).size(),
                        format_bytes(fullest->capacity_bytes));
  if (remedies.empty())
    refuse("the job does not fit: {}. No single change is enough; use larger devices or a smaller model", cause);
  refuse("the job does not fit: {}. Any one of these makes it fit: {}", cause, fmt::join(remedies, "; "));
}

}  // namespace pptrain
