#include "adapter_exchange.hpp"

#include <algorithm>

#include "pptrain/core/error.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

StartingAdapter::StartingAdapter(const World& world, const Config& config, const ModelSpec& model)
    : world_(world), config_(config), model_(model), spec_(configured_adapter(config.lora, model)) {
  if (world.is_root() && config.lora.init_from) {
    spec_ = inherited_adapter(stored_.emplace(*config.lora.init_from, model).spec(), spec_, config);
  }
  world.broadcast(spec_);
}

void StartingAdapter::write_to(const Stage& stage, Backend& backend, const Layout& layout) const {
  for (const AdapterTensor& tensor : adapter_tensors(model_, spec_)) {
    std::vector<float> values;
    if (stored_) values = stored_->read(tensor);
    if (config_.lora.init_from) world_.broadcast(values);
    if (layout.stage_of_layer(tensor.layer) != layout.stage_of(world_.rank())) continue;
    if (!config_.lora.init_from) values = initial_values(tensor, config_.train.seed);
    stage.adapters().write(backend, tensor.shape, values);
  }
}

std::vector<float> gather_tensor(const World& world, const Stage& stage, Backend& backend, const Layout& layout,
                                 const AdapterTensor& tensor) {
  const int owner = layout.rank_of(0, layout.stage_of_layer(tensor.layer));
  std::vector<float> values;
  if (world.rank() == owner) {
    values = stage.adapters().read(backend, tensor.shape);
    if (!world.is_root()) world.send(std::exchange(values, {}), 0);
  } else if (world.is_root()) {
    values.resize(tensor.shape.rows * tensor.shape.columns);
    world.receive(values, owner);
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    fail("the last step made {} non-finite. Lower optimizer.learning_rate", tensor.shape.name);
  }
  return values;
}

}  // namespace pptrain
