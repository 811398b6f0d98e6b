#include "tokenizer_class.hpp"

#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

constexpr const char* qwen_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// The same, except that a combining mark counts as a letter.
constexpr const char* qwen3_5_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

Json replacing(const char* text, const char* content) {
  return {{"type", "Replace"}, {"pattern", {{"String", text}}}, {"content", content}};
}

Json sentencepiece_decoder(bool strips_space) {
  const Json strip{{"type", "Strip"}, {"content", " "}, {"start", strips_space ? 1 : 0}, {"stop", 0}};
  return {{"type", "Sequence"},
          {"decoders", {replacing("\u2581", " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}, strip}}};
}

void rebuild_llama(const TokenizerSettings& settings, Json& file) {
  if (!field_or(file.at("model"), "byte_fallback", false)) return;  // the class would ruin a byte-level vocabulary
  const bool prefix = settings.add_prefix_space.value_or(true);
  const char* scheme = settings.legacy ? "always" : "first";
  file["normalizer"] = nullptr;
  file["pre_tokenizer"] = {{"type", "Metaspace"},
                           {"replacement", "\u2581"},
                           {"prepend_scheme", prefix ? scheme : "never"},
                           {"split", false}};
  file["decoder"] = sentencepiece_decoder(prefix);
}

void rebuild_gemma(Json& file) {
  file["normalizer"] = replacing(" ", "\u2581");
  file["pre_tokenizer"] = nullptr;  // the class splits at spaces, of which none are left
  file["decoder"] = sentencepiece_decoder(false);
  file.at("model").update({{"byte_fallback", true}, {"fuse_unk", true}, {"ignore_merges", false}});
}

void rebuild_byte_level(const TokenizerSettings& settings, const Json& split, bool use_regex, Json& file) {
  const Json bytes{{"type", "ByteLevel"},
                   {"add_prefix_space", settings.add_prefix_space.value_or(false)},
                   {"trim_offsets", false},
                   {"use_regex", use_regex}};
  file["normalizer"] = {{"type", "NFC"}};
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, bytes}}};
  file["decoder"] = bytes;
  file.at("model").update({{"unk_token", nullptr}, {"ignore_merges", false}});
}

void overrule_added_tokens(const std::string& configured, Json& added) {
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < added.size(); ++i) places[added.at(i).at("content")] = i;
  for (Json& entry : parse_json(configured)) {
    const auto place = places.find(entry.at("content"));
    if (place == places.end()) {
      for (const char* flag : {"single_word", "lstrip", "rstrip", "normalized", "special"}) entry.emplace(flag, false);
      added.push_back(entry);
    } else {
      entry.erase("id");
      added[place->second].update(entry);
    }
  }
}

}  // namespace

void load_as_transformers(const TokenizerSettings& settings, Json& file) {
  overrule_added_tokens(settings.added_tokens_json, file["added_tokens"]);
  const std::string& name = settings.class_name;
  if (name == "LlamaTokenizer") {
    rebuild_llama(settings, file);
  } else if (name == "GemmaTokenizer") {
    rebuild_gemma(file);
  } else if (name == "Qwen2Tokenizer" || name == "Qwen3_5Tokenizer") {
    const char* pattern = name == "Qwen2Tokenizer" ? qwen_words : qwen3_5_words;
    const Json words{{"type", "Split"}, {"behavior", "Isolated"}, {"invert", false}, {"pattern", {{"Regex", pattern}}}};
    rebuild_byte_level(settings, words, false, file);
  } else if (name == "CohereTokenizer") {
    rebuild_byte_level(settings, {{"type", "Digits"}, {"individual_digits", true}}, true, file);
  }
}

}  // namespace pptrain
