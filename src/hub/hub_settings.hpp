#pragma once

#include <optional>

#include "pptrain/base/files.hpp"

namespace pptrain {

struct HubSettings {
  std::string endpoint;  ///< without a final slash
  fs::path cache;
  std::optional<std::string> token;
  bool offline = false;
};

/// From the environment variables of huggingface_hub, with its order of precedence.
HubSettings read_hub_settings();

}  // namespace pptrain
