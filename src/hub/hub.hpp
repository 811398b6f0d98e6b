#pragma once

#include "pptrain/hub/model_files.hpp"

namespace pptrain {

bool is_hub_id(const std::string& text);
/// Shares its cache, and its environment variables, with huggingface_hub.
std::unique_ptr<ModelFiles> open_hub_model(const std::string& path);

}  // namespace pptrain
