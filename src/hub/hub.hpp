#pragma once

#include "pptrain/hub/model_files.hpp"

namespace pptrain {

/// Shares its cache, and its environment variables, with huggingface_hub.
std::unique_ptr<ModelFiles> open_hub_model(const std::string& path);

}  // namespace pptrain
