#include <fmt/ranges.h>

#include <algorithm>

#include "pptrain/core/error.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

AdapterSpec configured_adapter(const LoraSettings& settings, const ModelSpec& model) {
  std::vector<std::string> names;
  for (const Projection& projection : model.projections()) names.emplace_back(projection.name);
  AdapterSpec adapter{settings.rank, settings.alpha, settings.dropout, {}};
  for (const std::string& target : settings.targets.value_or(names)) {
    const auto found = std::ranges::find(names, target);
    if (found == names.end()) {
      refuse("lora.targets has \"{}\". Write \"all\", or choose from {}", target, fmt::join(names, ", "));
    }
    adapter.targets.set(found - names.begin());
  }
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
  if (config.given.contains("lora.alpha")) stored.alpha = configured.alpha;
  stored.dropout = configured.dropout;
  return stored;
}

}  // namespace pptrain
