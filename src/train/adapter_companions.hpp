#pragma once

#include "pptrain/model/model_setup.hpp"
#include "token_usage.hpp"

namespace pptrain {

/// The files beside a run's adapter: its config, and the tokenizer, template and stop tokens that it was trained with.
FileTexts adapter_companions(ModelFiles& files, const ModelSetup& model, const Dataset& dataset,
                             const TokenUsage& usage);

}  // namespace pptrain
