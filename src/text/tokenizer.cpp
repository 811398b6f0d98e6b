#include "pptrain/text/tokenizer.hpp"

#include "added_tokens.hpp"
#include "bpe.hpp"
#include "pptrain/formats/json.hpp"
#include "steps.hpp"

namespace pptrain {

struct Tokenizer::Parts {
  std::vector<TextStep> steps;
  Bpe bpe;
  std::vector<std::string> added;
  std::vector<int32_t> document_start;
};

namespace {

std::string normalized(const std::vector<TextStep>& normalizer, const std::string& text) {
  std::string result;
  const std::string marks(text.size(), '\0');
  run_steps(normalizer, {text, marks, true, {}}, [&](const Piece& piece) { result = piece.text; });
  return result;
}

/// Added tokens are cut out before the text is normalized, or after it if they say so.
std::vector<TextStep> text_steps(const Json& added, const std::vector<TextStep>& normalizer,
                                 const PreTokenizer& pre_tokenizer) {
  AddedTokens before;
  AddedTokens after;
  for (const Json& entry : added) {
    if (field_or(entry, "single_word", false)) refuse_part("added token", entry);
    const AddedTokens::Token token{entry.at("id"), field_or(entry, "lstrip", false), field_or(entry, "rstrip", false)};
    if (field_or(entry, "normalized", false)) {
      after.add(normalized(normalizer, entry.at("content")), token);
    } else {
      before.add(entry.at("content"), token);
    }
  }
  std::vector<TextStep> steps{before};
  steps.insert(steps.end(), normalizer.begin(), normalizer.end());
  steps.emplace_back(after);
  steps.insert(steps.end(), pre_tokenizer.steps.begin(), pre_tokenizer.steps.end());
  return steps;
}

std::vector<int32_t> read_document_start(const Json& post_processor) {
  std::vector<int32_t> ids;
  for (const Json* part : parts_of(post_processor, "processors")) {
    if (part->at("type") == "ByteLevel") continue;  // it only adjusts offsets
    if (part->at("type") != "TemplateProcessing") refuse_part("post-processor", *part);
    for (const Json& item : part->at("single")) {
      if (item.contains("Sequence")) break;
      const std::string name = item.at("SpecialToken").at("id");
      for (const Json& id : part->at("special_tokens").at(name).at("ids")) ids.push_back(id);
    }
  }
  return ids;
}

}  // namespace

Tokenizer::Tokenizer(ModelFiles& files) : settings_(read_tokenizer_settings(files)) {
  const fs::path path = files.require(
      "tokenizer.json", "Save its tokenizer again with transformers, or give records of input_ids and labels");
  parts_ = read_json_file(path, [&](const Json& file) {
    const Json& model = file.at("model");
    const bool as_llama = settings_.llama_prepend_scheme && field_or(model, "byte_fallback", false);
    const Json llama_spaces{{"type", "Metaspace"},
                            {"replacement", "\u2581"},
                            {"prepend_scheme", settings_.llama_prepend_scheme.value_or("")},
                            {"split", false}};
    const auto normalizer = read_normalizer(as_llama ? Json() : field(file, "normalizer"));
    const auto pre_tokenizer = read_pre_tokenizer(as_llama ? llama_spaces : field(file, "pre_tokenizer"));
    std::vector<std::string> added;
    for (const Json& entry : field(file, "added_tokens")) added.push_back(entry.at("content"));
    return std::make_unique<const Parts>(Parts{text_steps(field(file, "added_tokens"), normalizer, pre_tokenizer),
                                               Bpe(model, pre_tokenizer.byte_level), std::move(added),
                                               read_document_start(field(file, "post_processor"))});
  });
}

Tokenizer::~Tokenizer() = default;

std::vector<std::string> Tokenizer::added_tokens() const { return parts_->added; }

Encoding Tokenizer::encode(std::string_view text, std::span<const ByteRange> marked) const {
  std::string marks(text.size(), '\0');
  for (const auto [begin, end] : marked) marks.replace(begin, end - begin, end - begin, '\1');
  Encoding encoding;
  run_steps(parts_->steps, {text, marks, true, {}}, [&](const Piece& piece) {
    if (!piece.token) return parts_->bpe.encode(piece, encoding);
    encoding.ids.push_back(*piece.token);
    encoding.marked.push_back(piece.marked());
  });
  return encoding;
}

std::vector<int32_t> Tokenizer::encode_document(std::string_view text) const {
  const auto end_token = settings_.special_tokens.find("eos_token");
  const auto end = end_token == settings_.special_tokens.end() ? Encoding{} : encode(end_token->second);
  if (end.ids.size() != 1) refuse("the model names no end token. Set eos_token in its tokenizer_config.json");

  std::vector<int32_t> ids = encode(text).ids;
  if (ids.empty()) return ids;
  const std::vector<int32_t>& start = parts_->document_start;
  if (std::ranges::mismatch(start, ids).in1 != start.end()) ids.insert(ids.begin(), start.begin(), start.end());
  if (ids.back() != end.ids[0]) ids.push_back(end.ids[0]);
  return ids;
}

}  // namespace pptrain
