#pragma once

// All ranks call these, and rank 0 prints.

#include "pptrain/config/adapter_choice.hpp"
#include "pptrain/generate/generation.hpp"

namespace pptrain {

struct Question {
  std::string prompt;
  std::optional<std::string> system;
  bool raw = false;  ///< the prompt is text to continue, not a chat's first turn
};

/// Prints the answer as it grows.
void sample_text(World& world, const Config& config, const AdapterChoice& adapter, const Question& question,
                 const GenerationSettings& settings);
/// Prints each record of the file as a JSON line, with its answer.
void sample_records(World& world, const Config& config, const AdapterChoice& adapter, const fs::path& file,
                    const GenerationSettings& settings);

}  // namespace pptrain
