#include "pptrain/plan/cost_model.hpp"

#include <algorithm>
#include <set>

#include "pptrain/model/embedding.hpp"
#include "pptrain/schedule/sweep_schedule.hpp"

namespace pptrain {
namespace {

constexpr int64_t process_bytes = 256 * mebibyte;  // on the host beside a GPU: the pinned copy buffer, and a batch

// The cost model's assumptions.
constexpr double seconds_per_launch = 7e-6;     // with the idle end of the kernel
constexpr double link_bytes_per_second = 1e10;  // to another card
constexpr double exposed_share = 0.05;          // of a copy that runs beside the computation

double flops_per_second(Arithmetic arithmetic, const Speed& speed) {
  switch (arithmetic) {
    case Arithmetic::matmul:
      return speed.efficiency.matmul * speed.flops_per_second;
    case Arithmetic::int8_matmul:
      return speed.efficiency.int8_matmul * speed.flops_per_second;
    case Arithmetic::attention:
      return speed.efficiency.attention * speed.flops_per_second;
  }
  broken_promise("a known arithmetic");
}

double operation_seconds(const OperationCost& cost, const Speed& speed) {
  return std::max(cost.flops / flops_per_second(cost.arithmetic, speed) / (cost.grouped ? speed.efficiency.grouped : 1),
                  cost.bytes / (speed.efficiency.memory * speed.bytes_per_second)) +
         cost.launches * seconds_per_launch;
}

int64_t nanoseconds_of(const Costs& costs, const Speed& speed, double other_seconds = 0) {
  double seconds = other_seconds;
  for (const OperationCost& cost : costs) seconds += operation_seconds(cost, speed);
  return std::llround(1e9 * seconds);
}

/// What the planner needs of one kind of layer.
struct LayerFigures {
  int64_t resident_bytes;
  int64_t host_bytes;
  int64_t gradient_bytes;
  int64_t always_saved_bytes;
  LayerNeeds needs;
  BlockCost cost;
};

}  // namespace

bool CostModel::LayerSums::is_uniform() const {
  for (int layer = 1; layer + 1 < std::ssize(sums_); ++layer) {
    if (over(layer, 1) != over(0, 1)) return false;
  }
  return true;
}

CostModel::CostModel(const PlanRequest& request, Layout candidate)
    : request_(request),
      candidate_(std::move(candidate)),
      memory_options_(list_memory_options(request, candidate_)),
      representatives_(request.model.representatives()) {
  size_micro_batches();
  for (const MemoryOptions& options : memory_options_) count(options);
  candidate_.attention_length = find_attention_length();
  const Nanoseconds& last = times_[0].back();
  const auto mean_layer = static_cast<double>(2 * last.forward.total()) / request.model.spec.layer_count();
  head_layers_ = static_cast<int>(std::lround(static_cast<double>(last.head) / mean_layer));
}

void CostModel::size_micro_batches() {
  const Workload& work = request_.workload;
  const int replicas = candidate_.replicas;
  const int64_t whole = std::max<int64_t>(1, candidate_.micro_batch_tokens / work.mean_example) * work.mean_example;
  const int64_t examples = divide_up(work.step_tokens, work.mean_example * replicas);
  micro_batches_ =
      std::min(examples, round_up(divide_up(work.step_tokens, whole * replicas), candidate_.micro_batch_multiple()));
  tokens_ = round_up(std::max(work.mean_example, divide_up(work.step_tokens, micro_batches_ * replicas)),
                     candidate_.token_multiple);
}

void CostModel::count(const MemoryOptions& options) {
  Arenas arenas;
  const Placement place = placement_for(request_.model, candidate_, options, arenas);
  const auto bytes_of = [&](const auto& build) {
    const int64_t before = arenas.device.used();
    build();
    return arenas.device.used() - before;
  };
  const auto gradient_bytes_for = [&](const std::vector<int>& layers) {
    int64_t sum = 0;
    for (const Adapter& adapter : take_adapters(place, layers, options.optimizer_on_host))
      sum += adapter.parameters().gradient().bytes();
    return sum;
  };
  // A step trains one of a sweep's adapters.
  const int64_t adapters = std::ssize(request_.model.adapters());
  const CostBasis basis = cost_basis(candidate_, options, tokens_, request_.workload);
  const int64_t empty_adapter = bytes_of([&] { gradient_bytes_for({}); });

  Bytes& bytes = bytes_.emplace_back();
  std::map<int, LayerFigures> figures;
  for (const int layer : std::set(representatives_.begin(), representatives_.end())) {
    const CountedLayer counted = count_layer(place, layer);
    counted.layer.check_runs_on(candidate_.device);
    const int64_t host_before = arenas.host.used();
    int64_t gradient = 0;
    const int64_t adapter = bytes_of([&] { gradient = gradient_bytes_for({layer}) / adapters; });
    figures[layer] = {counted.weight_bytes + adapter - empty_adapter,
                      arenas.host.used() - host_before,
                      gradient,
                      counted.always_saved_bytes,
                      counted.needs,
                      counted.layer.cost(basis)};
    bytes.largest.cover(counted.needs);
  }
  Costs head_cost;
  bytes.scratch =
      empty_adapter + bytes_of([&] { return StageScratch(place, bytes.largest, options.dequantized_bytes); });
  bytes.head = bytes_of([&] { head_cost = Head(place).cost(basis); });
  bytes.slot = bytes_of([&] { return Slot(place); });
  bytes.stream = bytes_of([&] { return place.take_stream(); });
  gradient_bytes_ = 0;
  for (const int layer : representatives_) {
    const LayerFigures& own = figures.at(layer);
    bytes.resident.push_back(own.resident_bytes);
    bytes.on_host.push_back(own.host_bytes);
    bytes.matrices.push_back(own.needs.matrix_bytes);
    bytes.always_saved.push_back(own.always_saved_bytes);
    bytes.activations.push_back(own.needs.activation_bytes);
    gradient_bytes_ += own.gradient_bytes;
  }

  times_.emplace_back();
  for (int stage = 0; stage < candidate_.stages; ++stage) {
    Nanoseconds& times = times_.back().emplace_back();
    const Speed speed = speed_of(request_, candidate_, stage);
    std::map<int, std::array<int64_t, 3>> by_kind;
    for (const auto& [layer, own] : figures) {
      // Offloaded state crosses the link both ways, once a step.
      const double optimizer = host_copy_seconds(2 * own.host_bytes / adapters) / static_cast<double>(micro_batches_);
      by_kind[layer] = {nanoseconds_of(own.cost.forward, speed), nanoseconds_of(own.cost.backward, speed, optimizer),
                        nanoseconds_of(own.cost.recompute, speed)};
    }
    for (const int layer : representatives_) {
      const auto [forward, backward, recompute] = by_kind.at(layer);
      times.forward.push_back(forward);
      times.backward.push_back(backward);
      times.recompute.push_back(recompute);
    }
    times.head = nanoseconds_of(head_cost, speed);
  }
  const Nanoseconds& times = times_.back()[0];
  for (const LayerSums* sums :
       std::array<const LayerSums*, 4>{&bytes.resident, &bytes.activations, &times.forward, &times.backward})
    all_layers_cost_the_same_ = all_layers_cost_the_same_ && sums->is_uniform();
}

int64_t CostModel::find_attention_length() const {
  constexpr int64_t length = 1024;  // within most windows
  Arenas arenas;
  MemoryOptions options = memory_options_[0];
  options.mlp_tokens = length;
  const BlockCost cost =
      count_layer(placement_for(request_.model, candidate_, options, arenas), representatives_.back())
          .layer.cost(cost_basis(candidate_, options, length, {length, length, length}));
  double attention = 0;
  double rest = 0;
  for (const OperationCost& operation : cost.forward + cost.backward) {
    const double seconds = operation.flops / flops_per_second(operation.arithmetic, speed_of(request_, candidate_, 0));
    (operation.arithmetic == Arithmetic::attention ? attention : rest) += seconds;
  }
  return attention > 0 ? 1 + std::llround(length * rest / attention) : INT32_MAX;
}

std::vector<RecomputeCounts> CostModel::uniform_policies(int layers, int options) const {
  const HardwareSettings& settings = request_.settings;
  const RecomputeCounts all_offloaded{.recomputed = candidate_.chunks, .offloaded = layers - candidate_.chunks};
  if (settings.offload_inputs == true) return {all_offloaded};
  if (settings.recompute == RecomputePolicy::keep) return {{.kept = layers}};
  std::vector<RecomputeCounts> policies;
  // The slower memory options come only after recomputation, which a sliced MLP needs anyway.
  if (!settings.recompute && options == 0 && memory_options_[0].mlp_tokens == candidate_.token_capacity)
    policies = {{.kept = layers}};
  policies.push_back({.recomputed = layers});
  if (!settings.offload_inputs && candidate_.device == DeviceKind::cuda) policies.push_back(all_offloaded);
  return policies;
}

std::vector<int> CostModel::range_sizes(int stage, int layers) const {
  // A round lasts as long as its longest range, so all stages put their odd layers into the last chunks, with the head.
  const int head = stage + 1 == candidate_.stages ? head_layers_ : 0;
  std::vector<int> sizes;
  for (int later = candidate_.chunks - 1; later >= 0; --later) {
    sizes.push_back(std::clamp((layers + head) / (later + 1), 1, layers - later));
    layers -= sizes.back();
  }
  return sizes;
}

RingSizes CostModel::rings_of(const StageChoice& choice, size_t chunk) const {
  const int stages = candidate_.stages;
  return {stages, static_cast<int>(chunk) * stages + choice.stage(), stages * candidate_.chunks};
}

int64_t CostModel::streamed_bytes(const StageChoice& choice, const LayerRange& range) const {
  int64_t sum = 0;
  for (const int layer : choice.streamed_layers()) {
    if (layer >= range.first && layer < range.first + range.count)
      sum += bytes_[choice.options].matrices.over(layer, 1);
  }
  return sum;
}

int64_t CostModel::arena_bytes(const StageChoice& choice) const {
  const Bytes& bytes = bytes_[choice.options];
  const int dropping_all = choice.counts.recomputed + choice.counts.offloaded;
  int64_t sum = bytes.scratch + (choice.stage() + 1 == candidate_.stages ? bytes.head : 0) +
                (dropping_all > 0 ? bytes.largest.activation_bytes : 0) +
                (choice.counts.offloaded > 0 ? StageMemory::offload_buffer_count * bytes.stream : 0) +
                std::min(choice.streamed, WeightStream::buffer_count) * bytes.largest.matrix_bytes -
                streamed_bytes(choice);
  const std::vector<RecomputeCounts> by_range = choice.counts_by_range();
  for (size_t chunk = 0; chunk < by_range.size(); ++chunk) {
    const LayerRange& range = choice.ranges[chunk];
    const RecomputeCounts& counts = by_range[chunk];
    const RingSizes rings = rings_of(choice, chunk);
    const int64_t slot = bytes.slot + (range.count - 1 - counts.offloaded) * bytes.stream +
                         bytes.always_saved.over(range.first, range.count) +
                         bytes.activations.over_last(range, counts.kept);
    sum += bytes.resident.over(range.first, range.count) + rings.slots * slot +
           (rings.inputs + rings.outputs + rings.gradients) * bytes.stream;
  }
  return sum;
}

int64_t CostModel::host_bytes(const StageChoice& choice) const {
  const Bytes& bytes = bytes_[choice.options];
  int64_t sum = (choice.stage() == 0 ? Embedding::host_bytes(request_.model.spec) : 0) +
                (candidate_.device == DeviceKind::cuda ? process_bytes : 0) + streamed_bytes(choice);
  const std::vector<RecomputeCounts> by_range = choice.counts_by_range();
  for (size_t chunk = 0; chunk < by_range.size(); ++chunk) {
    sum += bytes.on_host.over(choice.ranges[chunk].first, choice.ranges[chunk].count) +
           bytes.stream * rings_of(choice, chunk).slots * by_range[chunk].offloaded;
  }
  return sum;
}

int64_t CostModel::peak_bytes(const StageChoice& choice) const {
  return arena_bytes(choice) + traits_of(candidate_.device).reserved_bytes +
         (candidate_.device == DeviceKind::cpu ? host_bytes(choice) : 0);
}

int64_t CostModel::activation_bytes() const {
  return tokens_ * size_of(candidate_.precision) * request_.model.spec.stream_width();
}

double CostModel::copy_seconds() const { return static_cast<double>(activation_bytes()) / link_bytes_per_second; }

double CostModel::host_copy_seconds(int64_t bytes) const {
  return static_cast<double>(bytes) / static_cast<double>(request_.settings.host_link_rate);
}

std::vector<RangeCost> CostModel::range_costs(const StageChoice& choice) const {
  const Nanoseconds& times = times_[choice.options][choice.stage()];
  const std::vector<RecomputeCounts> by_range = choice.counts_by_range();
  std::vector<RangeCost> costs;
  for (size_t chunk = 0; chunk < by_range.size(); ++chunk) {
    const LayerRange& range = choice.ranges[chunk];
    const RecomputeCounts& counts = by_range[chunk];
    const bool has_head = choice.stage() + 1 == candidate_.stages && chunk + 1 == by_range.size();
    const int dropping_all = counts.recomputed + counts.offloaded;
    const int64_t forward = times.forward.over(range.first, range.count) + (has_head ? times.head : 0);
    const int64_t backward =
        times.backward.over(range.first, range.count) + times.recompute.over(range.first, dropping_all);
    // Weights come from the host in both passes. Inputs go there in the forward pass, and come back beside the weights.
    const double weights = host_copy_seconds(streamed_bytes(choice, range));
    const double inputs = host_copy_seconds(counts.offloaded * activation_bytes());
    const double exposed = exposed_share * (weights + inputs);
    costs.push_back({std::max(1e-9 * static_cast<double>(forward), weights) + exposed,
                     std::max(1e-9 * static_cast<double>(backward), weights + inputs) + exposed});
  }
  return costs;
}

double CostModel::seconds(const StageChoice& choice) const {
  double sum = candidate_.stages > 1 ? 2 * copy_seconds() : 0;
  for (const RangeCost& cost : range_costs(choice)) sum += cost.forward + cost.backward;
  return sum;
}

double CostModel::seconds_between_steps() const {
  const double stage_bytes = static_cast<double>(gradient_bytes_) / candidate_.stages;
  return 2 * stage_bytes * (candidate_.replicas - 1) / candidate_.replicas / link_bytes_per_second;
}

double CostModel::step_seconds(double slowest_stage_seconds) const {
  // Either all adapters' micro-batches take the time, or one step's way there and back. A meeting costs about a turn.
  const int64_t adapters = std::ssize(request_.model.adapters());
  const int64_t meeting = adapters > 1 && candidate_.stages > 1 ? 1 : 0;
  const int64_t turns = std::max(adapters * micro_batches_, micro_batches_ + candidate_.stages - 1) + meeting;
  return static_cast<double>(turns) / static_cast<double>(adapters) * slowest_stage_seconds + seconds_between_steps();
}

double CostModel::step_seconds(std::span<const RangeCost> ranges) const {
  const auto seconds_for = [&](int64_t count) {
    if (const auto adapters = static_cast<int>(request_.model.sweep.size()))
      return sweep_step_seconds(adapters, static_cast<int>(count), ranges, copy_seconds());
    return seconds_of(one_forward_one_backward(candidate_.stages, static_cast<int>(count), candidate_.chunks), ranges,
                      copy_seconds());
  };
  // Once the pipeline is full, each further group of micro-batches adds the same.
  const int64_t further = std::max<int64_t>(0, micro_batches_ / candidate_.stages - 4);
  const int64_t walked = micro_batches_ - further * candidate_.stages;
  const double seconds = seconds_for(walked);
  return seconds +
         (further > 0 ? static_cast<double>(further) * (seconds - seconds_for(walked - candidate_.stages)) : 0) +
         seconds_between_steps();
}

}  // namespace pptrain
