#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "pptrain/base/error.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {
namespace {

void choose_targets(const std::vector<std::string>& wanted, AdapterSpec& adapter) {
  for (const std::string& target : wanted) {
    if (std::ranges::count(adapter.targets, target) == 0)
      refuse(R"(lora.targets has "{}". Write "all" or "dense", or choose from {})", target,
             fmt::join(adapter.targets, ", "));
  }
  std::erase_if(adapter.targets, [&](const std::string& name) { return std::ranges::count(wanted, name) == 0; });
}

/// Where layers differ, some lack a target. The adapter then says what it really has, as its files will.
void narrow_to_adapted(const ModelSpec& model, AdapterSpec& adapter) {
  std::set<int> layers;
  std::set<std::string> targets;
  for (const TensorSpec& weight : model.tensors.all()) {
    if (!adapter.adapts(weight)) continue;
    layers.insert(weight.layer);
    targets.insert(weight.projection->target);
  }
  if (layers.empty()) {
    refuse("layers {} to {} have none of lora.targets. Change it, lora.first_layer or lora.last_layer",
           adapter.first_layer, adapter.last_layer);
  }
  adapter.first_layer = *layers.begin();
  adapter.last_layer = *layers.rbegin();
  std::erase_if(adapter.targets, [&](const std::string& name) { return !targets.contains(name); });
}

void require_plain_for_experts(const AdapterSpec& adapter) {
  if (std::ranges::count(adapter.targets, experts_target) == 0 || (!adapter.dora && adapter.dropout == 0)) return;
  refuse(R"({0} is set, and PEFT has no such adapter for experts. Remove {0}, or set lora.targets = "dense")",
         adapter.dora ? "lora.dora" : "lora.dropout");
}

}  // namespace

AdapterSpec configured_adapter(const LoraSettings& settings, const ModelSpec& model) {
  const int layers = model.layer_count();
  AdapterSpec adapter{.rank = settings.rank,
                      .alpha = settings.alpha,
                      .dropout = settings.dropout,
                      .targets = model.tensors.targets(),
                      .rslora = settings.rslora,
                      .dora = settings.dora,
                      .first_layer = settings.first_layer,
                      .last_layer = settings.last_layer < 0 ? layers - 1 : settings.last_layer};
  if (adapter.last_layer >= layers || adapter.first_layer > adapter.last_layer) {
    refuse("lora.first_layer and lora.last_layer must be in order, from 0 to {}", layers - 1);
  }
  if (settings.targets == std::vector<std::string>{"dense"}) {
    std::erase(adapter.targets, experts_target);
  } else if (settings.targets) {
    choose_targets(*settings.targets, adapter);
  }
  narrow_to_adapted(model, adapter);
  if (!settings.init_from) require_plain_for_experts(adapter);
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
  require_plain_for_experts(stored);
  return stored;
}

}  // namespace pptrain
