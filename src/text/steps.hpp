#pragma once

// The normalizers and pre-tokenizers of tokenizer.json.

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <vector>

#include "piece.hpp"
#include "regex.hpp"

namespace pptrain {

struct PreTokenizer {
  std::vector<TextStep> steps;
  bool byte_level = false;  ///< the vocabulary spells bytes as printable characters
};

/// The parts of a "Sequence", which lists them under `list_name`, or else the part itself.
std::vector<const nlohmann::json*> parts_of(const nlohmann::json& part, const char* list_name);
std::vector<TextStep> read_normalizer(const nlohmann::json& normalizer);
PreTokenizer read_pre_tokenizer(const nlohmann::json& pre_tokenizer);
std::string prepend_scheme_of(const nlohmann::json& metaspace);
TextStep replace(const Regex& pattern, const std::string& content);
[[noreturn]] void refuse_part(std::string_view kind, const nlohmann::json& part);

/// Pieces that have become tokens skip the remaining steps, and empty ones vanish.
void run_steps(std::span<const TextStep> steps, const Piece& piece, const PieceSink& sink);
std::string rewrite(std::span<const TextStep> normalizer, std::string_view text);

}  // namespace pptrain
