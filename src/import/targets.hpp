#pragma once

#include "foreign_settings.hpp"

namespace pptrain {

/// The modules to adapt, in PEFT's terms.
struct ForeignTargets {
  std::string key;  ///< for messages
  bool all_linear = false;
  Words names{};          ///< each is the end of a module's name
  std::string pattern{};  ///< a regular expression for the whole name
  bool experts = false;
};

/// Sets lora.targets, and the layers. PEFT passes over names that a model lacks, so this reads the model's config.json.
void carry_targets(const ForeignTargets& wanted, Draft& draft);

}  // namespace pptrain
