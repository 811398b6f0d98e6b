#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace pptrain {

/// Joins tokens, spelled as in the vocabulary, into text. `decoder` is that part of tokenizer.json.
std::string run_decoder(const nlohmann::json& decoder, std::vector<std::string> tokens);

}  // namespace pptrain
