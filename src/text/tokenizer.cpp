#include "pptrain/text/tokenizer.hpp"

#include "added_tokens.hpp"
#include "bpe.hpp"
#include "decoder.hpp"
#include "pptrain/base/json.hpp"
#include "steps.hpp"
#include "tokenizer_class.hpp"

namespace pptrain {

struct Tokenizer::Parts {
  std::vector<TextStep> steps;
  std::vector<TextStep> steps_without_added;
  Bpe bpe;
  std::vector<std::string> added;
  std::vector<int32_t> document_start;
  std::unordered_map<int32_t, std::string> spellings;
  Json decoder;

  Encoding encode(std::string_view text, std::span<const ByteRange> marked, Origin origin,
                  bool with_added = true) const {
    std::string marks(text.size(), '\0');
    for (const auto [begin, end] : marked) marks.replace(begin, end - begin, end - begin, '\1');
    Encoding encoding;
    encoding.ids.reserve(text.size() / 3);
    run_steps(with_added ? steps : steps_without_added, {text, marks, origin, {}}, [&](const Piece& piece) {
      if (!piece.token) return bpe.encode(piece, encoding);
      encoding.ids.push_back(*piece.token);
      encoding.marked.push_back(piece.marked());
    });
    return encoding;
  }
};

namespace {

/// Added tokens are cut out before the text is normalized, or after it if they say so.
std::vector<TextStep> text_steps(const Json& added, const std::vector<TextStep>& normalizer,
                                 const PreTokenizer& pre_tokenizer) {
  AddedTokens before;
  AddedTokens after;
  for (const Json& entry : added) {
    if (field_or(entry, "single_word", false)) refuse_part("added token", entry);
    const AddedTokens::Token token{token_id_of(entry.at("id")), field_or(entry, "lstrip", false),
                                   field_or(entry, "rstrip", false)};
    if (field_or(entry, "normalized", false)) {
      after.add(rewrite(normalizer, entry.at("content").get<std::string>()), token);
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
      for (const Json& id : part->at("special_tokens").at(name).at("ids")) ids.push_back(token_id_of(id));
    }
  }
  return ids;
}

std::unordered_map<int32_t, std::string> read_spellings(const Json& file, const std::vector<TextStep>& normalizer) {
  std::unordered_map<int32_t, std::string> spellings;
  for (const auto& [token, id] : file.at("model").at("vocab").items()) spellings[id] = token;
  for (const Json& entry : file.at("added_tokens")) {
    const std::string content = entry.at("content");
    spellings[entry.at("id")] = field_or(entry, "normalized", false) ? rewrite(normalizer, content) : content;
  }
  return spellings;
}

fs::path find_tokenizer_json(ModelFiles& files) {
  if (const auto path = files.find("tokenizer.json")) return *path;
  const bool has_sentencepiece = files.find("tokenizer.model").has_value();
  refuse(
      "the model {} has no tokenizer.json{}. Make one with transformers, by "
      "`AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)`, or give records of input_ids and labels",
      files.name(), has_sentencepiece ? ", and pptrain does not read its tokenizer.model" : "");
}

}  // namespace

Tokenizer::Tokenizer(ModelFiles& files) : settings_(read_tokenizer_settings(files)) {
  parts_ = read_json_file(find_tokenizer_json(files), [&](Json file) {
    load_as_transformers(settings_, file);
    const auto normalizer = read_normalizer(field(file, "normalizer"));
    const auto pre_tokenizer = read_pre_tokenizer(field(file, "pre_tokenizer"));
    Bpe bpe(file.at("model"), pre_tokenizer.byte_level);
    auto steps = text_steps(file.at("added_tokens"), normalizer, pre_tokenizer);
    std::vector<std::string> added;
    for (const Json& entry : file.at("added_tokens")) added.push_back(entry.at("content"));
    auto start = read_document_start(field(file, "post_processor"));
    auto spellings = read_spellings(file, normalizer);
    return std::make_unique<const Parts>(Parts{std::move(steps), text_steps(Json::array(), normalizer, pre_tokenizer),
                                               std::move(bpe), std::move(added), std::move(start), std::move(spellings),
                                               field(file, "decoder")});
  });
}

Tokenizer::~Tokenizer() = default;

std::vector<std::string> Tokenizer::added_tokens() const { return parts_->added; }

std::span<const int32_t> Tokenizer::document_start() const { return parts_->document_start; }

Encoding Tokenizer::encode(std::string_view text, std::span<const ByteRange> marked) const {
  return parts_->encode(text, marked, Origin::text_start);
}

std::vector<int32_t> Tokenizer::spell(std::string_view text) const {
  return parts_->encode(text, {}, Origin::text_start, false).ids;
}

Encoding Tokenizer::encode_document(std::string_view text, std::span<const ByteRange> marked, Passage passage) const {
  const auto end_token = settings_.special_tokens.find("eos_token");
  const auto end = end_token == settings_.special_tokens.end() ? Encoding{} : encode(end_token->second);
  if (end.ids.size() != 1) refuse("the model names no end token. Set eos_token in its tokenizer_config.json");

  Encoding encoding = parts_->encode(text, marked, passage.starts ? Origin::text_start : Origin::passage_start);
  auto& [ids, marks] = encoding;
  if (ids.empty() && passage.starts) return encoding;
  const std::vector<int32_t>& start = parts_->document_start;
  if (passage.starts && std::ranges::mismatch(start, ids).in1 != start.end()) {
    ids.insert(ids.begin(), start.begin(), start.end());
    marks.insert(marks.begin(), start.size(), false);
  }
  if (passage.ends && (ids.empty() || ids.back() != end.ids[0])) {
    ids.push_back(end.ids[0]);
    marks.push_back(true);
  }
  return encoding;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::vector<std::string> tokens;
  for (const int32_t id : ids) {
    const auto found = parts_->spellings.find(id);
    if (found != parts_->spellings.end()) tokens.push_back(found->second);
  }
  return run_decoder(parts_->decoder, std::move(tokens));
}

std::string Tokenizer::decode_after(std::span<const int32_t> ids, size_t known) const {
  const std::string before = decode(ids.first(known));
  const std::string all = decode(ids);
  // They disagree where a character's bytes lie on both sides.
  return all.starts_with(before) ? all.substr(before.size()) : decode(ids.subspan(known));
}

}  // namespace pptrain
