#include "pptrain/runtime/stored_adapter.hpp"

#include "pptrain/base/log.hpp"

namespace pptrain {

StoredAdapter::StoredAdapter(Config job, const World& world, const AdapterChoice& adapter) : config_(std::move(job)) {
  if (adapter.applied && world.is_root()) require_adapter(adapter.folder);
  if (world.is_root() && fs::exists(adapter.folder / adapter_config_name)) base_ = base_model_of(adapter.folder);
  if (!adapter.applied || adapter.on_other_weights) base_.digests.clear();
  if (!config_.given.contains("model.quantization"))
    config_.model.quantization = base_.quantization.value_or(config_.model.quantization);
  world.broadcast(config_.model.quantization);
  if (adapter.applied && base_.quantization && base_.quantization != config_.model.quantization) {
    log("The adapter was trained with model.quantization = \"{}\", and runs here with \"{}\"",
        name_of(*base_.quantization), name_of(config_.model.quantization));
  }
  // The stored adapter's own config overrules [lora]. Matmuls are exact, as they will be in other tools.
  if (adapter.applied) {
    config_.lora.init_from = adapter.folder;
    std::erase_if(config_.given, [](const auto& entry) { return entry.first.starts_with("lora."); });
  }
  config_.model.int8_matmul = false;
}

void StoredAdapter::load(LoadedModel& model, const PlanRequest& request) const {
  for (const auto& [tensor, digest] : base_model_in(model.load(request)).digests) base_.require_digest(tensor, digest);
}

}  // namespace pptrain
