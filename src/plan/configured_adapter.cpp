#include <fmt/ranges.h>

#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

AdapterSpec configured_adapter(const LoraSettings& settings, const ModelSpec& model) {
  const int layers = model.layer_count();
  const std::vector<std::string> names = model.tensors.targets();
  AdapterSpec adapter{.rank = settings.rank,
                      .alpha = settings.alpha,
                      .dropout = settings.dropout,
                      .targets = names,
                      .rslora = settings.rslora,
                      .dora = settings.dora,
                      .first_layer = settings.first_layer,
                      .last_layer = settings.last_layer < 0 ? layers - 1 : settings.last_layer};
  if (adapter.last_layer >= layers || adapter.first_layer > adapter.last_layer) {
    refuse("lora.first_layer and lora.last_layer must be in order, from 0 to {}", layers - 1);
  }
  if (!settings.targets) return adapter;
  for (const std::string& target : *settings.targets) {
    if (std::ranges::count(names, target) == 0)
      refuse("lora.targets has \"{}\". Write \"all\", or choose from {}", target, fmt::join(names, ", "));
  }
  std::erase_if(adapter.targets,
                [&](const std::string& name) { return std::ranges::count(*settings.targets, name) == 0; });
  return adapter;
}

AdapterSpec inherited_adapter(AdapterSpec stored, const AdapterSpec& configured, const Config& config) {
  const auto check = [&](const char* key, bool same) {
    if (same || !config.given.contains(key)) return;
    refuse("{} differs from that of the adapter in {}. Remove the key, or lora.init_from", key,
           config.lora.init_from->string());
  };
  check("lora.rank", stored.rank == configured.rank);
  check("lora.targets", stored.targets == configured.targets);
  check("lora.rslora", stored.rslora == configured.rslora);
  check("lora.dora", stored.dora == configured.dora);
  check("lora.first_layer", stored.first_layer == configured.first_layer);
  check("lora.last_layer", stored.last_layer == configured.last_layer);
  if (config.given.contains("lora.alpha")) stored.alpha = configured.alpha;
  stored.dropout = configured.dropout;
  return stored;
}

}  // namespace pptrain
