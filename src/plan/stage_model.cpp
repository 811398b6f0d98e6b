#include "pptrain/plan/stage_model.hpp"

#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/pipeline/stage_memory.hpp"

namespace pptrain {
namespace {

constexpr int64_t process_bytes = 256 * mebibyte;  // on the host beside a GPU: the pinned copy buffer, and a batch

// The cost model's assumptions. None was measured on a GPU.
constexpr double product_efficiency = 0.8;  // of the data sheet's peak
constexpr double attention_efficiency = 0.55;
constexpr double memory_efficiency = 0.8;
constexpr double seconds_per_slice = 2e-5;      // two launches, and the idle end of each
constexpr double link_bytes_per_second = 1e10;  // PCIe, to the host or another card
constexpr double exposed_share = 0.05;          // of a copy that runs beside the computation

constexpr std::array most_frugal_first{RecomputePolicy::offload, RecomputePolicy::recompute, RecomputePolicy::cheap,
                                       RecomputePolicy::keep};

std::vector<MemoryOptions> list_economies(const PlanRequest& request, const Layout& frame) {
  const HardwareSettings& settings = request.settings;
  const DeviceTraits traits = traits_of(frame.device);
  const auto whole_rows = [&](int64_t tokens) {
    return std::min(round_up(tokens, frame.token_multiple), frame.token_capacity);
  };
  MemoryOptions memory_options{settings.offload_optimizer.value_or(false),
                               settings.dequantized_bytes.value_or(traits.dequantized_bytes),
                               whole_rows(settings.mlp_tokens.value_or(frame.token_capacity))};
  std::vector memory_options{memory_options};
  // On the CPU, host memory is the device's.
  if (!settings.offload_optimizer && frame.device == DeviceKind::cuda && !request.model.adapter.dora) {
    memory_options.optimizer_on_host = true;
    memory_options.push_back(memory_options);
  }
  for (int halving = 0; halving < 3 && !settings.dequantized_bytes && request.model.quantization != Quantization::none;
       ++halving) {
    memory_options.dequantized_bytes /= 2;
    memory_options.push_back(memory_options);
  }
  const bool may_slice =
      !settings.mlp_tokens && settings.recompute.value_or(RecomputePolicy::recompute) == RecomputePolicy::recompute;
  for (int parts = 2; parts <= 16 && may_slice; parts *= 2) {
    const int64_t tokens = whole_rows(divide_up(frame.token_capacity, parts));
    if (std::exchange(memory_options.mlp_tokens, tokens) != tokens) memory_options.push_back(memory_options);
  }
  return memory_options;
}

}  // namespace

int StageChoice::count(RecomputePolicy recompute) const {
  const int level = static_cast<int>(recompute);
  const auto at_least = [&](int wanted) {
    return wanted == 0 ? layers : std::clamp(rung - (wanted - 1) * layers, 0, layers);
  };
  return at_least(level) - at_least(level + 1);
}

std::vector<RecomputePolicy> RangeChoice::recompute() const {
  // Offloaded layers come early, so that the backward pass has work to do while their inputs return.
  std::vector<RecomputePolicy> layer_by_layer;
  for (const RecomputePolicy kind : most_frugal_first) layer_by_layer.insert(layer_by_layer.end(), count(kind), kind);
  std::swap(layer_by_layer.front(), layer_by_layer[count(RecomputePolicy::offload)]);
  return layer_by_layer;
}

StageModel::StageModel(const PlanRequest& request, Layout frame)
    : request_(request), frame_(std::move(frame)), economies_(list_economies(request, frame_)) {
  for (const MemoryOptions& memory_options : economies_) parts_.push_back(count_parts(memory_options));
  const Workload& work = request.workload;
  const int64_t whole = std::max<int64_t>(1, frame_.micro_batch_tokens / work.mean_example) * work.mean_example;
  const int64_t examples = divide_up(work.step_tokens, work.mean_example * frame_.replicas);
  micro_batches_ =
      std::min(examples, round_up(divide_up(work.step_tokens, whole * frame_.replicas), frame_.micro_batch_multiple()));
  tokens_ = static_cast<double>(
      round_up(std::max(work.mean_example, divide_up(work.step_tokens, micro_batches_ * frame_.replicas)),
               frame_.token_multiple));
  const ModelSetup& model = request.model;
  weights_ = static_cast<double>(model.frozen_per_layer());
  for (const Product product : all_products)
    widths_ += static_cast<double>(model.inputs(product) + model.outputs(product));
  down_weights_ = static_cast<double>(model.inputs(Product::down) * model.outputs(Product::down));
  trained_weights_ = static_cast<double>(model.trained_per_layer());
  const Speed speed = speed_of(request, frame_, frame_.stages - 1);
  const double layer = cost({-1, 1, {1}}, 0, speed).forward;
  head_layers_ =
      static_cast<int>(std::lround(cost({frame_.stages * frame_.chunks - 1, 0, {}}, 0, speed).forward / (2 * layer)));
}

std::vector<RangeChoice> StageModel::ranges(int stage, const StageChoice& choice) const {
  std::array<int, 4> left{};
  for (const RecomputePolicy kind : most_frugal_first) left.at(static_cast<size_t>(kind)) = choice.count(kind);
  std::vector<RangeChoice> ranges(frame_.chunks);
  // A round lasts as long as its longest range, so all stages put their odd layers into the last chunks, with the head.
  const int head = stage + 1 == frame_.stages ? head_layers_ : 0;
  for (int chunk = 0, undealt = choice.layers; chunk < frame_.chunks; ++chunk) {
    const int later = frame_.chunks - 1 - chunk;
    const int even = (undealt + head) / (later + 1);
    RangeChoice& range = ranges[chunk] = {chunk * frame_.stages + stage, std::clamp(even, 1, undealt - later), {}};
    undealt -= range.layers;
    int unfilled = range.layers;
    for (const RecomputePolicy kind : most_frugal_first) {
      const auto level = static_cast<size_t>(kind);
      range.counts.at(level) = std::min(left.at(level), kind == RecomputePolicy::offload ? unfilled - 1 : unfilled);
      left.at(level) -= range.counts.at(level);
      unfilled -= range.counts.at(level);
    }
  }
  return ranges;
}

StageModel::Parts StageModel::count_parts(const MemoryOptions& memory_options) const {
  Arenas arenas;
  const Placement place = placement_for(request_.model, frame_, memory_options, arenas);
  const auto bytes_of = [&](const auto& build) {
    const int64_t before = arenas.device.used();
    build();
    return arenas.device.used() - before;
  };
  const int64_t any_adapter = bytes_of([&] { return AdapterStore(place, 0, memory_options.optimizer_on_host); });
  const int64_t layer = bytes_of([&] {
    AdapterStore store(place, 1, memory_options.optimizer_on_host);
    return DecoderLayer(place, store, 0);
  });
  const CheapActivations cheap(place, Purpose::activations);
  return {any_adapter +
              bytes_of([&] { return std::pair(Scratch(place, memory_options.dequantized_bytes), take_totals(place)); }),
          layer - any_adapter,
          arenas.host.used(),
          bytes_of([&] { return Head(place); }),
          bytes_of([&] { return Slot(place); }),
          bytes_of([&] { return take_hidden_state(place); }),
          bytes_of([&] { return CheapActivations(place, Purpose::activations); }),
          bytes_of([&] { return Activations(place, Purpose::activations, cheap); })};
}

std::pair<int, int> StageModel::rungs(int layers, int memory_options) const {
  const HardwareSettings& settings = request_.settings;
  const int all_recomputed = 2 * layers;
  const int all_offloaded = 3 * layers - frame_.chunks;
  if (settings.offload_inputs == true) return {all_offloaded, all_offloaded};
  if (settings.recompute && *settings.recompute != RecomputePolicy::recompute) {
    const int only = static_cast<int>(*settings.recompute) * layers;
    return {only, only};
  }
  const bool recomputes =
      settings.recompute || memory_options > 0 || economies_[memory_options].mlp_tokens < frame_.token_capacity;
  const bool may_offload = !settings.offload_inputs && frame_.device == DeviceKind::cuda;
  return {recomputes ? all_recomputed : 0, may_offload ? all_offloaded : all_recomputed};
}

int64_t StageModel::arena_bytes(int stage, const StageChoice& choice) const {
  const Parts& parts = parts_[choice.memory_options];
  const bool recomputes = choice.count(RecomputePolicy::keep) + choice.count(RecomputePolicy::cheap) < choice.layers;
  int64_t bytes = parts.fixed + choice.layers * parts.layer + (stage + 1 == frame_.stages ? parts.head : 0) +
                  (choice.count(RecomputePolicy::keep) < choice.layers ? parts.cheap : 0) +
                  (recomputes ? parts.costly : 0) +
                  (choice.count(RecomputePolicy::offload) > 0 ? StageMemory::transit_count * parts.hidden_state : 0);
  for (const RangeChoice& range : ranges(stage, choice)) {
    const RingSizes rings(frame_.stages, range.index, frame_.stages * frame_.chunks);
    const int kept = range.count(RecomputePolicy::keep);
    const int64_t slot = parts.slot + (range.layers - 1 - range.count(RecomputePolicy::offload)) * parts.hidden_state +
                         kept * parts.cheap + (kept + range.count(RecomputePolicy::cheap)) * parts.costly;
    bytes += rings.slots * slot + (rings.inputs + rings.outputs + rings.gradients) * parts.hidden_state;
  }
  return bytes;
}

int64_t StageModel::embedding_bytes(int stage) const {
  const ModelSpec& spec = request_.model.spec;
  return stage == 0 ? int64_t{spec.vocabulary} * spec.hidden * size_of(spec.stored_type) : 0;
}

int64_t StageModel::host_bytes(int stage, const StageChoice& choice) const {
  const Parts& parts = parts_[choice.memory_options];
  int inputs = 0;
  for (const RangeChoice& range : ranges(stage, choice)) {
    inputs += RingSizes(frame_.stages, range.index, frame_.stages * frame_.chunks).slots *
              range.count(RecomputePolicy::offload);
  }
  return embedding_bytes(stage) + choice.layers * parts.layer_host + inputs * parts.hidden_state +
         (frame_.device == DeviceKind::cuda ? process_bytes : 0);
}

int64_t StageModel::peak_bytes(int stage, const StageChoice& choice) const {
  return arena_bytes(stage, choice) + traits_of(frame_.device).reserved_bytes +
         (frame_.device == DeviceKind::cpu ? host_bytes(stage, choice) : 0);
}

double StageModel::copy_seconds() const {
  return tokens_ * static_cast<double>(size_of(frame_.precision) * request_.model.spec.hidden) / link_bytes_per_second;
}

RangeCost StageModel::cost(const RangeChoice& range, int economy_index, const Speed& speed) const {
  const ModelSpec& spec = request_.model.spec;
  const MemoryOptions& memory_options = economies_[economy_index];
  const auto width = static_cast<double>(size_of(frame_.precision));
  const double per_byte = 1 / (memory_efficiency * speed.bytes_per_second);
  const double per_flop = 1 / (product_efficiency * speed.flops_per_second);

  // Each slice of tokens reads the weights again, and quantized ones are first written out.
  const double slices = std::ceil(tokens_ / static_cast<double>(memory_options.mlp_tokens));
  const double weight_width = frame_.int8_matmul ? 1 : width;
  const double expanding = (weight_width + 0.5) * per_byte +
                           weight_width * seconds_per_slice / static_cast<double>(memory_options.dequantized_bytes);
  const double per_weight =
      2 * tokens_ * per_flop / (frame_.int8_matmul ? speed.int8_gain : 1) +
      slices * (weight_width * per_byte / 2 + (request_.model.quantization == Quantization::none ? 0 : expanding));
  const double attention_product = tokens_ *
                                   static_cast<double>(request_.workload.mean_example * spec.heads.query_width()) /
                                   (attention_efficiency * speed.flops_per_second);
  const double norms_and_gate = tokens_ * width * (4.0 * spec.hidden + 3.0 * spec.intermediate) * per_byte;
  const double codes_and_sums = frame_.int8_matmul ? tokens_ * widths_ * 4 * per_byte : 0;
  const double forward =
      weights_ * per_weight + 2 * attention_product + 3 * norms_and_gate + codes_and_sums + 4 * seconds_per_slice;
  const double backward = forward + 5 * attention_product + 2 * norms_and_gate;

  const int offloaded = range.count(RecomputePolicy::offload);
  const double offloading = offloaded * exposed_share * copy_seconds();
  const double optimizer = memory_options.optimizer_on_host ? 24 * trained_weights_ / link_bytes_per_second : 0;
  const double targets = tokens_ * request_.workload.target_share;
  const double head = 2.0 * spec.vocabulary * spec.hidden * (2 * targets * per_flop + width * per_byte);
  return {range.layers * forward + offloading + (range.index + 1 == frame_.stages * frame_.chunks ? head : 0),
          range.layers * (backward + optimizer / static_cast<double>(micro_batches_)) + offloading +
              range.count(RecomputePolicy::cheap) * norms_and_gate +
              (range.count(RecomputePolicy::recompute) + offloaded) *
                  (forward - (spec.post_norms ? 0 : down_weights_ * per_weight))};
}

double StageModel::seconds(int stage, const StageChoice& choice, const Speed& speed) const {
  double sum = frame_.stages > 1 ? 2 * copy_seconds() : 0;
  for (const RangeChoice& range : ranges(stage, choice)) {
    const RangeCost passes = cost(range, choice.memory_options, speed);
    sum += passes.forward + passes.backward;
  }
  return sum;
}

double StageModel::summing_seconds() const {
  const double gradient_bytes = 4 * trained_weights_ * request_.model.spec.layers / frame_.stages;
  return 2 * gradient_bytes * (frame_.replicas - 1) / frame_.replicas / link_bytes_per_second;
}

double StageModel::step_seconds(double slowest_stage_seconds) const {
  return static_cast<double>(micro_batches_ + frame_.stages - 1) * slowest_stage_seconds + summing_seconds();
}

double StageModel::step_seconds(std::span<const RangeCost> ranges) const {
  const auto seconds_for = [&](int64_t count) {
    return seconds_of(one_forward_one_backward(frame_.stages, static_cast<int>(count), frame_.chunks), ranges,
                      copy_seconds());
  };
  // Once the pipeline is full, each further group of micro-batches adds the same.
  const int64_t further = std::max<int64_t>(0, micro_batches_ / frame_.stages - 4);
  const int64_t walked = micro_batches_ - further * frame_.stages;
  const double seconds = seconds_for(walked);
  return seconds + (further > 0 ? static_cast<double>(further) * (seconds - seconds_for(walked - frame_.stages)) : 0) +
         summing_seconds();
}

}  // namespace pptrain
