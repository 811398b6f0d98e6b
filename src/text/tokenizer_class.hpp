#pragma once

#include <nlohmann/json_fwd.hpp>

#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

/// Changes the content of tokenizer.json as transformers 5 does. Some of its classes keep only the vocabulary, the
/// merges and the post-processor, and all let tokenizer_config.json overrule the added tokens.
void load_as_transformers(const TokenizerSettings& settings, nlohmann::json& file);

}  // namespace pptrain
