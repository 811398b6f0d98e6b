#pragma once

#include "pptrain/generate/generation.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

inline GeneratingModel generating(LoadedModel& model, bool with_adapter) {
  return {model.stage(),
          model.layout(),
          model.setup().spec,
          {.adapter = with_adapter ? &model.stage().adapter() : nullptr}};
}

/// As `generate`, with a progress bar and a summary.
void answer_all(const World& world, const GeneratingModel& model, const Prompts& prompts,
                const GenerationSettings& settings, const std::function<void(int64_t, const Answer&)>& on_answer);

}  // namespace pptrain
