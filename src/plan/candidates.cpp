#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/plan/cost_model.hpp"

namespace pptrain {
namespace {

constexpr int64_t most_token_counts = 16;
constexpr int64_t smallest_micro_batch = 128;
constexpr int narrowest_for_int8 = 512;  // in a narrower model, the matmuls are not what takes the time
constexpr int most_chunks = 5;

DType precision_for(const PlanRequest& request) {
  const DType precision = request.machines.precision(request.precision);
  if (precision != DType::f16 || !request.model.spec.overflows_fp16) return precision;
  refuse(
      "the activations of {} overflow fp16. Use cards from the RTX 30 series or the A100 on, with "
      R"(model.precision = "auto", or another model)",
      request.model.spec.model_type);
}

bool is_quantized(const PlanRequest& request) { return !request.model.spec.tensors.has_format(Quantization::none); }

/// Whether matmuls run in int8: the values to try.
std::vector<bool> int8_options(const PlanRequest& request) {
  if (request.int8_matmul == true && !is_quantized(request)) {
    refuse(R"(model.matmul = "int8" needs quantized weights. Set it to "exact", or model.quantization to "nf4")");
  }
  if (request.int8_matmul) return {*request.int8_matmul};
  const bool may_gain = is_quantized(request) && request.model.spec.hidden >= narrowest_for_int8;
  return may_gain ? std::vector{false, true} : std::vector{false};
}

void check_settings(const PlanRequest& request) {
  const HardwareSettings& settings = request.settings;
  const int64_t ranks = std::ssize(request.machines.ranks);
  if (settings.stages > request.model.spec.layer_count()) {
    refuse("hardware.stages is {}, but the model has only {} layers. Use fewer stages; the other ranks become replicas",
           *settings.stages, request.model.spec.layer_count());
  }
  if (ranks % settings.stages.value_or(1) != 0) {
    refuse(
        "hardware.stages is {0}, which does not divide the job's {1} rank(s). Start it with `mpirun -np {0}`, or "
        "change hardware.stages",
        *settings.stages, ranks);
  }
  if (settings.micro_batch_tokens.value_or(INT64_MAX) < request.workload.longest_example) {
    refuse(
        "hardware.micro_batch_tokens is {}, but the longest example has {} tokens. Raise it, or lower train.max_length",
        *settings.micro_batch_tokens, request.workload.longest_example);
  }
  if (std::ranges::any_of(request.model.adapters(), [](const AdapterSpec& own) { return own.dora && own.dropout > 0; }))
    refuse("DoRA with dropout would need every frozen matmul twice. Set lora.dropout = 0");
  if (request.model.adapter.dora && settings.offload_optimizer == true)
    refuse("DoRA reads its magnitudes on the device. Remove hardware.offload_optimizer");
  if (settings.memory_limits.size() > 1 && std::ssize(settings.memory_limits) != ranks) {
    refuse("hardware.memory_limit lists {} sizes for {} ranks. Give one, or one for each rank",
           settings.memory_limits.size(), ranks);
  }
  if ((settings.offload_inputs == true || settings.mlp_tokens) &&
      settings.recompute.value_or(RecomputePolicy::recompute) != RecomputePolicy::recompute) {
    refuse("hardware.offload_inputs and hardware.mlp_tokens need recomputed layers. Set hardware.recompute = \"all\"");
  }
}

std::vector<int64_t> micro_batch_sizes(const PlanRequest& request, int replicas) {
  if (request.settings.micro_batch_tokens) return {*request.settings.micro_batch_tokens};
  const Workload& work = request.workload;
  // Whole examples rarely add up evenly, so a step that is to be one micro-batch needs some room.
  const int64_t whole_step = std::min(work.step_tokens, divide_up(work.step_tokens, replicas) + work.longest_example);
  const int64_t usual = traits_of(request.machines.device).micro_batch_tokens;
  std::vector sizes{std::min(whole_step, usual)};
  // Below the longest example a smaller size saves no memory, and below the usual one it changes nothing.
  const int64_t least = std::min(work.longest_example, std::max(work.mean_example, smallest_micro_batch));
  while (sizes.back() > least) sizes.push_back(std::max(least, sizes.back() / 2));
  // A GPU prepares its weights once for each micro-batch, so larger ones can still pay.
  for (int64_t size = usual; request.machines.device == DeviceKind::cuda && size < std::min(whole_step, 4 * usual);
       size *= 2)
    sizes.push_back(std::min(whole_step, 2 * size));
  return sizes;
}

}  // namespace

std::vector<Layout> candidate_layouts(const PlanRequest& request) {
  check_settings(request);
  std::vector<std::string> hosts;
  for (const RankDevice& rank : request.machines.ranks) hosts.push_back(rank.host);
  const int ranks = static_cast<int>(hosts.size());
  const int64_t multiple = traits_of(request.machines.device).row_multiple;

  Layout candidate;
  candidate.device = request.machines.device;
  candidate.ranks = ranks_by_host(hosts);
  candidate.precision = precision_for(request);
  candidate.chunks = static_cast<int>(request.settings.chunks.value_or(1));
  std::vector<Layout> candidates;
  for (candidate.stages = 1; candidate.stages <= std::min(ranks, request.model.spec.layer_count());
       ++candidate.stages) {
    if (ranks % candidate.stages != 0 || request.settings.stages.value_or(candidate.stages) != candidate.stages)
      continue;
    if (candidate.chunks > 1 &&
        (candidate.stages == 1 || candidate.stages * candidate.chunks > request.model.spec.layer_count()))
      continue;
    candidate.replicas = ranks / candidate.stages;
    candidate.cache = {divide_up(request.cache.sequences, candidate.replicas), request.cache.tokens};
    for (const int64_t tokens : micro_batch_sizes(request, candidate.replicas)) {
      const int64_t needed = std::max(tokens, request.workload.longest_example);
      candidate.micro_batch_tokens = tokens;
      candidate.token_multiple = multiple == 1 ? 1 : round_up(divide_up(needed, most_token_counts), multiple);
      candidate.token_capacity = round_up(needed, candidate.token_multiple);
      for (const bool int8_matmul : int8_options(request)) {
        candidate.int8_matmul = int8_matmul;
        candidates.push_back(candidate);
      }
    }
  }
  if (candidates.empty()) {
    refuse("hardware.chunks is {}, which needs at least two stages, with that many layers each. Lower it",
           candidate.chunks);
  }
  return candidates;
}

std::vector<Layout> interleaved_candidates(const PlanRequest& request, Layout candidate) {
  std::vector<Layout> candidates;
  if (request.settings.chunks || !request.model.sweep.empty() || candidate.stages == 1) return candidates;
  for (candidate.chunks = 2;
       candidate.chunks <= std::min(most_chunks, request.model.spec.layer_count() / candidate.stages);
       ++candidate.chunks)
    candidates.push_back(candidate);
  return candidates;
}

std::vector<MemoryOptions> list_memory_options(const PlanRequest& request, const Layout& candidate) {
  const HardwareSettings& settings = request.settings;
  const DeviceTraits traits = traits_of(candidate.device);
  const auto whole_rows = [&](int64_t tokens) {
    return std::min(round_up(tokens, candidate.token_multiple), candidate.token_capacity);
  };
  MemoryOptions options{settings.offload_optimizer.value_or(false),
                        settings.dequantized_bytes.value_or(traits.dequantized_bytes),
                        whole_rows(settings.mlp_tokens.value_or(candidate.token_capacity))};
  std::vector list{options};
  // On the CPU, host memory is the device's.
  if (!settings.offload_optimizer && candidate.device == DeviceKind::cuda && !request.model.adapter.dora) {
    options.optimizer_on_host = true;
    list.push_back(options);
  }
  for (int halving = 0; halving < 3 && !settings.dequantized_bytes && is_quantized(request); ++halving) {
    options.dequantized_bytes /= 2;
    list.push_back(options);
  }
  const bool may_slice =
      !settings.mlp_tokens && settings.recompute.value_or(RecomputePolicy::recompute) == RecomputePolicy::recompute;
  for (int parts = 2; parts <= 16 && may_slice; parts *= 2) {
    const int64_t tokens = whole_rows(divide_up(candidate.token_capacity, parts));
    if (std::exchange(options.mlp_tokens, tokens) != tokens) list.push_back(options);
  }
  return list;
}

CostBasis cost_basis(const Layout& layout, const MemoryOptions& options, int64_t tokens, const Workload& workload) {
  return {.tokens = static_cast<double>(tokens),
          .example_length = static_cast<double>(workload.mean_example),
          .targets = static_cast<double>(tokens) * workload.target_share,
          .element_bytes = static_cast<double>(size_of(layout.precision)),
          .int8_matmul = layout.int8_matmul,
          .dequantized_bytes = static_cast<double>(options.dequantized_bytes)};
}

int64_t capacity_of(const PlanRequest& request, const Layout& candidate, int stage) {
  const std::vector<int64_t>& limits = request.settings.memory_limits;
  int64_t capacity = INT64_MAX;
  for (int replica = 0; replica < candidate.replicas; ++replica) {
    const int rank = candidate.rank_of(replica, stage);
    capacity = std::min({capacity, request.machines.ranks[rank].capacity_bytes,
                         limits.empty() ? INT64_MAX : limits[rank % limits.size()]});
  }
  return capacity;
}

Speed speed_of(const PlanRequest& request, const Layout& candidate, int stage) {
  Speed slowest{INFINITY, INFINITY};
  for (int replica = 0; replica < candidate.replicas; ++replica) {
    const Speed speed = request.machines.speed_of(candidate.rank_of(replica, stage));
    if (speed.flops_per_second < slowest.flops_per_second) slowest = speed;
  }
  return slowest;
}

}  // namespace pptrain
