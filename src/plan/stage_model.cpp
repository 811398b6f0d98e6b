#include "pptrain/plan/stage_model.hpp"

#include <algorithm>

#include "pptrain/core/error.hpp"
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

std::vector<StageEconomy> list_economies(const PlanRequest& request, const Layout& frame) {
  const HardwareSettings& settings = request.settings;
  const DeviceTraits traits = traits_of(frame.device);
  const auto whole_rows = [&](int64_t tokens) {
    return std::min(round_up(tokens, frame.token_multiple), frame.token_capacity);
  };
  StageEconomy economy{settings.offload_optimizer.value_or(false),
                       settings.expansion_bytes.value_or(traits.expansion_bytes),
                       whole_rows(settings.mlp_tokens.value_or(frame.token_capacity))};
  std::vector economies{economy};
  // On the CPU, host memory is the device's.
  if (!settings.offload_optimizer && frame.device == DeviceKind::cuda) {
    economy.optimizer_on_host = true;
    economies.push_back(economy);
  }
  for (int halving = 0; halving < 3 && !settings.expansion_bytes && request.model.quantization != Quantization::none;
       ++halving) {
    economy.expansion_bytes /= 2;
    economies.push_back(economy);
  }
  const bool may_slice =
      !settings.mlp_tokens && settings.retention.value_or(Retention::recompute) == Retention::recompute;
  for (int parts = 2; parts <= 16 && may_slice; parts *= 2) {
    const int64_t tokens = whole_rows(divide_up(frame.token_capacity, parts));
    if (std::exchange(economy.mlp_tokens, tokens) != tokens) economies.push_back(economy);
  }
  return economies;
}

}  // namespace

int StageChoice::count(Retention retention) const {
  const int level = static_cast<int>(retention);
  const auto at_least = [&](int wanted) {
    return wanted == 0 ? layers : std::clamp(rung - (wanted - 1) * layers, 0, layers);
  };
  return at_least(level) - at_least(level + 1);
}

std::vector<Retention> StageChoice::retention() const {
  // Offloaded layers come early, so that the backward pass has work to do while their inputs return.
  std::vector<Retention> layer_by_layer;
  for (const Retention kind : {Retention::offload, Retention::recompute, Retention::cheap, Retention::keep}) {
    layer_by_layer.insert(layer_by_layer.end(), count(kind), kind);
  }
  if (layer_by_layer.front() == Retention::offload)
    std::swap(layer_by_layer.front(), layer_by_layer[count(Retention::offload)]);
  return layer_by_layer;
}

StageModel::StageModel(const PlanRequest& request, Layout frame)
    : request_(request), frame_(std::move(frame)), economies_(list_economies(request, frame_)) {
  for (const StageEconomy& economy : economies_) parts_.push_back(count_parts(economy));
  const Workload& work = request.workload;
  const int64_t whole = std::max<int64_t>(1, frame_.micro_batch_tokens / work.mean_example) * work.mean_example;
  micro_batches_ = divide_up(work.step_tokens, whole * frame_.replicas);
  tokens_ = static_cast<double>(
      round_up(std::max(work.mean_example, divide_up(work.step_tokens, micro_batches_ * frame_.replicas)),
               frame_.token_multiple));
  const ModelSetup& model = request.model;
  for (const Product product : all_products)
    weights_ += static_cast<double>(model.inputs(product) * model.outputs(product));
  down_weights_ = static_cast<double>(model.inputs(Product::down) * model.outputs(Product::down));
  trained_weights_ = static_cast<double>(model.trained_per_layer());
}

StageModel::Parts StageModel::count_parts(const StageEconomy& economy) const {
  Arenas arenas;
  const Placement place = placement_for(request_.model, frame_, economy, arenas);
  const auto bytes_of = [&](const auto& build) {
    const int64_t before = arenas.device.used();
    build();
    return arenas.device.used() - before;
  };
  const int64_t any_adapter = bytes_of([&] { return AdapterStore(place, 0, economy.optimizer_on_host); });
  const int64_t layer = bytes_of([&] {
    AdapterStore store(place, 1, economy.optimizer_on_host);
    return DecoderLayer(place, store, 0);
  });
  const CheapActivations cheap(place, Purpose::activations);
  return {
      any_adapter + bytes_of([&] { return std::pair(Scratch(place, economy.expansion_bytes), take_totals(place)); }),
      layer - any_adapter,
      arenas.host.used(),
      bytes_of([&] { return Head(place); }),
      bytes_of([&] { return Slot(place); }),
      bytes_of([&] { return take_hidden_state(place); }),
      bytes_of([&] { return CheapActivations(place, Purpose::activations); }),
      bytes_of([&] { return Activations(place, Purpose::activations, cheap); })};
}

std::pair<int, int> StageModel::rungs(int layers, int economy) const {
  const HardwareSettings& settings = request_.settings;
  const int all_recomputed = 2 * layers;
  const int all_offloaded = 3 * layers - 1;
  if (settings.offload_inputs == true) return {all_offloaded, all_offloaded};
  if (settings.retention && *settings.retention != Retention::recompute) {
    const int only = static_cast<int>(*settings.retention) * layers;
    return {only, only};
  }
  const bool recomputes = settings.retention || economy > 0 || economies_[economy].mlp_tokens < frame_.token_capacity;
  const bool may_offload = !settings.offload_inputs && frame_.device == DeviceKind::cuda;
  return {recomputes ? all_recomputed : 0, may_offload ? all_offloaded : all_recomputed};
}

int64_t StageModel::arena_bytes(int stage, const StageChoice& choice) const {
  const Parts& parts = parts_[choice.economy];
  const RingSizes rings(frame_.stages, stage, frame_.stages);
  const int kept = choice.count(Retention::keep);
  const int retained = kept + choice.count(Retention::cheap);
  const int offloaded = choice.count(Retention::offload);
  const int hidden_states = rings.inputs + rings.outputs + rings.gradients +
                            rings.slots * (choice.layers - 1 - offloaded) +
                            (offloaded > 0 ? StageMemory::transit_count : 0);
  return parts.fixed + choice.layers * parts.layer + (stage + 1 == frame_.stages ? parts.head : 0) +
         rings.slots * parts.slot + hidden_states * parts.hidden_state +
         (rings.slots * kept + (kept < choice.layers ? 1 : 0)) * parts.cheap +
         (rings.slots * retained + (retained < choice.layers ? 1 : 0)) * parts.costly;
}

int64_t StageModel::embedding_bytes(int stage) const {
  const ModelSpec& spec = request_.model.spec;
  return stage == 0 ? int64_t{spec.vocabulary} * spec.hidden * size_of(spec.stored_type) : 0;
}

int64_t StageModel::host_bytes(int stage, const StageChoice& choice) const {
  const Parts& parts = parts_[choice.economy];
  const int inputs = RingSizes(frame_.stages, stage, frame_.stages).slots * choice.count(Retention::offload);
  return embedding_bytes(stage) + choice.layers * parts.layer_host + inputs * parts.hidden_state +
         (frame_.device == DeviceKind::cuda ? process_bytes : 0);
}

int64_t StageModel::peak_bytes(int stage, const StageChoice& choice) const {
  return arena_bytes(stage, choice) + traits_of(frame_.device).reserved_bytes +
         (frame_.device == DeviceKind::cpu ? host_bytes(stage, choice) : 0);
}

double StageModel::seconds(int stage, const StageChoice& choice, const Speed& speed) const {
  const ModelSpec& spec = request_.model.spec;
  const StageEconomy& economy = economies_[choice.economy];
  const auto width = static_cast<double>(size_of(traits_of(frame_.device).precision));
  const double per_byte = 1 / (memory_efficiency * speed.bytes_per_second);
  const double per_flop = 1 / (product_efficiency * speed.flops_per_second);

  // Each slice of tokens reads the weights again, and quantized ones are first written out.
  const double slices = std::ceil(tokens_ / static_cast<double>(economy.mlp_tokens));
  const double expanding = width * per_byte + width * seconds_per_slice / static_cast<double>(economy.expansion_bytes);
  const double per_weight =
      2 * tokens_ * per_flop +
      slices * (width * per_byte / 2 + (request_.model.quantization == Quantization::none ? 0 : expanding));
  const double attention_product = tokens_ *
                                   static_cast<double>(request_.workload.mean_example * spec.heads.query_width()) /
                                   (attention_efficiency * speed.flops_per_second);
  const double norms_and_gate = tokens_ * width * (4.0 * spec.hidden + 3.0 * spec.intermediate) * per_byte;
  const double forward = weights_ * per_weight + 2 * attention_product + 3 * norms_and_gate + 4 * seconds_per_slice;
  const double backward = forward + 5 * attention_product + 2 * norms_and_gate;
  const double copy = tokens_ * width * spec.hidden / link_bytes_per_second;

  const int offloaded = choice.count(Retention::offload);
  const double optimizer = economy.optimizer_on_host ? 24 * trained_weights_ / link_bytes_per_second : 0;
  const double head = 2.0 * spec.vocabulary * spec.hidden * (2 * tokens_ * per_flop + width * per_byte);
  return choice.layers * (forward + backward + optimizer / static_cast<double>(micro_batches_)) +
         choice.count(Retention::cheap) * norms_and_gate +
         (choice.count(Retention::recompute) + offloaded) * (forward - down_weights_ * per_weight) +
         offloaded * 2 * exposed_share * copy + (frame_.stages > 1 ? 2 * copy : 0) +
         (stage + 1 == frame_.stages ? head : 0);
}

double StageModel::step_seconds(double slowest_stage_seconds) const {
  const double gradient_bytes = 4 * trained_weights_ * request_.model.spec.layers / frame_.stages;
  const double summing = 2 * gradient_bytes * (frame_.replicas - 1) / frame_.replicas / link_bytes_per_second;
  return static_cast<double>(micro_batches_ + frame_.stages - 1) * slowest_stage_seconds + summing;
}

}  // namespace pptrain
