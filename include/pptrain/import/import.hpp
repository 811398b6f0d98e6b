#pragma once

#include <vector>

#include "pptrain/base/files.hpp"

namespace pptrain {

struct ImportedConfig {
  std::string toml;                      ///< with the differences as comments at its top
  std::vector<std::string> differences;  ///< each starts with the other trainer's key
};

/// From a YAML file of Axolotl or LLaMA-Factory. Their batch is that of one GPU, and the job ran on `gpus` of them.
ImportedConfig import_config(const fs::path& file, int gpus);

}  // namespace pptrain
