#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/plan/stage_model.hpp"

namespace pptrain {
namespace {

constexpr int64_t most_token_counts = 16;
constexpr int64_t smallest_micro_batch = 128;
constexpr int narrowest_for_8_bits = 512;  // in a narrower model, the products are not what takes the time
constexpr int most_chunks = 5;

void check_shapes(const ModelSetup& model, DeviceKind device) {
  for (const Product product : all_products) {
    const int64_t width = model.inputs(product);
    if (width % 8 != 0) refuse("the model has a layer {} wide. Choose one whose widths are multiples of 8", width);
    if (model.quantization != Quantization::none && width % block_size != 0) {
      refuse("the model has a layer {} wide, and quantizing needs multiples of 64. Set model.quantization = \"none\"",
             width);
    }
  }
  const int size = model.spec.heads.size;
  if (device == DeviceKind::cuda && (size > 256 || size % 16 != 0 || model.spec.rope.frequencies.size() % 8 != 0)) {
    refuse(
        "the model's head size is {}, and on a GPU it and its part under RoPE must be multiples of 16, up to 256. "
        "Choose another model, or set "
        "hardware.device = \"cpu\"",
        size);
  }
  require_quantizable(model.spec, model.quantization);
  if (model.spec.prequantized && model.quantization != Quantization::nf4) {
    refuse(
        R"(model.quantization must be "nf4", since the checkpoint is stored so. Set it, or use the original checkpoint)");
  }
}

/// Whether products may run in 8 bits: the values to try.
std::vector<bool> arithmetics(const PlanRequest& request) {
  const bool quantized = request.model.quantization != Quantization::none;
  if (request.int8_matmul == true && !quantized) {
    refuse(R"(model.matmul = "int8" needs quantized weights. Set it to "exact", or model.quantization to "nf4")");
  }
  if (request.int8_matmul) return {*request.int8_matmul};
  return quantized && request.model.spec.hidden >= narrowest_for_8_bits ? std::vector{false, true} : std::vector{false};
}

/// A weight costs 4 FLOPs a token. Attention runs 9 products over half of the keys, at about two thirds of the speed.
int64_t attention_length(const ModelSetup& model, double int8_gain) {
  const auto weights = static_cast<double>(model.frozen_per_layer());
  return 1 + std::llround(4 * weights / int8_gain / (13.5 * static_cast<double>(model.spec.heads.query_width())));
}

void check_settings(const PlanRequest& request) {
  const HardwareSettings& settings = request.settings;
  const int64_t ranks = std::ssize(request.machines.ranks);
  if (settings.stages > request.model.spec.layers) {
    refuse("hardware.stages is {}, but the model has only {} layers. Use fewer stages; the other ranks become replicas",
           *settings.stages, request.model.spec.layers);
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
  const AdapterSpec& adapter = request.model.adapter;
  if (adapter.dora && adapter.dropout > 0)
    refuse("DoRA with dropout would need every frozen product twice. Set lora.dropout = 0");
  if (adapter.dora && settings.offload_optimizer == true)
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
  std::vector sizes{std::min(whole_step, traits_of(request.machines.device).micro_batch_tokens)};
  // Below the longest example a smaller size saves no memory, and below the usual one it changes nothing.
  const int64_t least = std::min(work.longest_example, std::max(work.mean_example, smallest_micro_batch));
  while (sizes.back() > least) sizes.push_back(std::max(least, sizes.back() / 2));
  return sizes;
}

}  // namespace

std::vector<Layout> candidate_frames(const PlanRequest& request) {
  check_shapes(request.model, request.machines.device);
  check_settings(request);
  std::vector<std::string> hosts;
  for (const RankDevice& rank : request.machines.ranks) hosts.push_back(rank.host);
  const int ranks = static_cast<int>(hosts.size());
  const int64_t multiple = traits_of(request.machines.device).row_multiple;

  Layout frame;
  frame.device = request.machines.device;
  frame.ranks = ranks_by_host(hosts);
  frame.cache_tokens = request.cache_tokens;
  frame.precision = request.machines.precision(request.precision);
  frame.chunks = static_cast<int>(request.settings.chunks.value_or(1));
  std::vector<Layout> frames;
  for (frame.stages = 1; frame.stages <= std::min(ranks, request.model.spec.layers); ++frame.stages) {
    if (ranks % frame.stages != 0 || request.settings.stages.value_or(frame.stages) != frame.stages) continue;
    if (frame.chunks > 1 && (frame.stages == 1 || frame.stages * frame.chunks > request.model.spec.layers)) continue;
    frame.replicas = ranks / frame.stages;
    for (const int64_t tokens : micro_batch_sizes(request, frame.replicas)) {
      const int64_t needed = std::max(tokens, request.workload.longest_example);
      frame.micro_batch_tokens = tokens;
      frame.token_multiple = multiple == 1 ? 1 : round_up(divide_up(needed, most_token_counts), multiple);
      frame.token_capacity = round_up(needed, frame.token_multiple);
      for (const bool int8_matmul : arithmetics(request)) {
        frame.int8_matmul = int8_matmul;
        frame.attention_length =
            attention_length(request.model, int8_matmul ? request.machines.speed_of(0).int8_gain : 1);
        frames.push_back(frame);
      }
    }
  }
  if (frames.empty()) {
    refuse("hardware.chunks is {}, which needs at least two stages, with that many layers each. Lower it",
           frame.chunks);
  }
  return frames;
}

std::vector<Layout> interleaved_frames(const PlanRequest& request, Layout frame) {
  std::vector<Layout> frames;
  if (request.settings.chunks || frame.stages == 1) return frames;
  for (frame.chunks = 2; frame.chunks <= std::min(most_chunks, request.model.spec.layers / frame.stages);
       ++frame.chunks)
    frames.push_back(frame);
  return frames;
}

int64_t capacity_of(const PlanRequest& request, const Layout& frame, int stage) {
  const std::vector<int64_t>& limits = request.settings.memory_limits;
  int64_t capacity = INT64_MAX;
  for (int replica = 0; replica < frame.replicas; ++replica) {
    const int rank = frame.rank_of(replica, stage);
    capacity = std::min({capacity, request.machines.ranks[rank].capacity_bytes,
                         limits.empty() ? INT64_MAX : limits[rank % limits.size()]});
  }
  return capacity;
}

Speed speed_of(const PlanRequest& request, const Layout& frame, int stage) {
  Speed slowest{INFINITY, INFINITY};
  for (int replica = 0; replica < frame.replicas; ++replica) {
    const Speed speed = request.machines.speed_of(frame.rank_of(replica, stage));
    if (speed.flops_per_second < slowest.flops_per_second) slowest = speed;
  }
  return slowest;
}

}  // namespace pptrain
