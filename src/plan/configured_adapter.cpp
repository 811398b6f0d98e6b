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

}  // namespace pptrain
