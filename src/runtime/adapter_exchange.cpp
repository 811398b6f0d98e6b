#include "pptrain/runtime/adapter_exchange.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/digest.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AdapterSpec, rank, alpha, dropout, targets, rslora, dora, first_layer, last_layer)

namespace {

StateMember member_of(StatePart part) {
  if (part == StatePart::mean) return &TrainedState::mean;
  return part == StatePart::variance ? &TrainedState::variance : &TrainedState::master;
}

}  // namespace

void AdapterExchange::scatter(StatePart part,
                              const std::function<std::vector<float>(const AdapterTensor&)>& values_of) const {
  for (const AdapterTensor& tensor : tensors) {
    std::vector<float> values = world.is_root() ? tensor.to_device_order(values_of(tensor)) : std::vector<float>();
    for (int replica = 0; replica < layout.replicas; ++replica) {
      const int owner = layout.rank_of(replica, layout.stage_of_layer(tensor.layer));
      world.hand_over(values, tensor.shape.rows * tensor.shape.columns, 0, owner);
      if (world.rank() == owner)
        stage.adapter().parameters().write(backend, member_of(part), tensor.device_shape(), values);
    }
    note_progress();
  }
}

void AdapterExchange::gather(StatePart part, const std::function<void(std::vector<float>)>& take) const {
  for (const AdapterTensor& tensor : tensors) {
    const int owner = layout.rank_of(0, layout.stage_of_layer(tensor.layer));
    std::vector<float> values;
    if (world.rank() == owner)
      values = stage.adapter().parameters().read(backend, member_of(part), tensor.device_shape());
    world.hand_over(values, tensor.shape.rows * tensor.shape.columns, owner, 0);
    if (world.is_root()) take(tensor.to_file_order(std::move(values)));
  }
}

void AdapterExchange::initialize(uint64_t seed) const {
  for (const AdapterTensor& tensor : tensors) {
    if (layout.stage_of_layer(tensor.layer) != layout.stage_of(world.rank())) continue;
    stage.adapter().parameters().write(backend, &TrainedState::master, tensor.device_shape(),
                                       initial_values(tensor, seed));
  }
  stage.start_adapter();
}

StartingAdapter::StartingAdapter(const World& world, const Config& config, const ModelSpec& model)
    : config_(config), model_(model), spec_(configured_adapter(config.lora, model)) {
  if (world.is_root() && config.lora.init_from) {
    spec_ = inherited_adapter(stored_.emplace(*config.lora.init_from, model).spec(), spec_, config);
  }
  std::string text = Json(spec_).dump();
  world.broadcast(text);
  spec_ = Json::parse(text);
}

Identity StartingAdapter::identity() const {
  if (!stored_) return {};
  Digest digest;
  for (const AdapterTensor& tensor : adapter_tensors(model_, spec_)) {
    const std::vector<float> values = stored_->read(tensor);
    digest.add(std::as_bytes(std::span(values)));
    note_progress();
  }
  return {{"lora.init_from", digest.hex()}};
}

void StartingAdapter::write_to(const AdapterExchange& exchange) const {
  if (config_.lora.init_from) {
    exchange.scatter(StatePart::weights, [&](const AdapterTensor& tensor) { return stored_->read(tensor); });
    return exchange.stage.refresh_adapter();
  }
  exchange.initialize(config_.train.seed);
}

}  // namespace pptrain
