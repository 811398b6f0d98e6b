#include "tokenizer_draft.hpp"

#include "bpe.hpp"
#include "pptrain/text/unicode.hpp"
#include "tokenizer_class.hpp"

namespace pptrain {

TokenizerDraft::TokenizerDraft(ModelFiles& model, int most_tokens) {
  const auto counted = [&](const Json& stored) {
    const int32_t id = token_id_of(stored);
    if (id >= most_tokens)
      refuse("the id {} lies far past the model's vocabulary. Check that they belong together", id);
    size_ = std::max(size_, id + 1);
    return id;
  };
  const fs::path path = model.require("tokenizer.json", "Tokens can be added only to a model that has one");
  const TokenizerSettings settings = read_tokenizer_settings(model);
  read_json_file(path, [&](Json file) {
    load_as_transformers(settings, tokenizer_ = std::move(file));
    for (const Json& id : tokenizer_.at("model").at("vocab")) counted(id);
    for (const Json& entry : tokenizer_.at("added_tokens")) added_ids_[entry.at("content")] = counted(entry.at("id"));
  });
  if (const auto config = model.find("tokenizer_config.json"))
    settings_ = read_json_file(*config, [](Json whole) { return whole; });
}

int32_t TokenizerDraft::add(Json entry) {
  const std::string text = entry.at("content");
  if (added_ids_.contains(text)) return added_ids_.at(text);
  const Json& ordinary = tokenizer_.at("model").at("vocab");
  const int32_t id = added_ids_[text] = ordinary.contains(text) ? token_id_of(ordinary.at(text)) : size_++;
  entry.erase("id");
  // Converters to other formats look for added tokens there.
  if (field(settings_, "added_tokens_decoder").is_object())
    settings_["added_tokens_decoder"][std::to_string(id)] = entry;
  entry["id"] = id;
  tokenizer_["added_tokens"].push_back(std::move(entry));
  is_changed_ = true;
  return id;
}

int32_t TokenizerDraft::add_special(const std::string& text) {
  return add({{"content", text},
              {"special", true},
              {"normalized", false},
              {"single_word", false},
              {"lstrip", false},
              {"rstrip", false}});
}

void TokenizerDraft::add_tokens_of(const fs::path& other, int32_t last_id) {
  read_json_file(other, [&](const Json& file) {
    std::map<int32_t, Json> by_id;
    for (const Json& entry : field(file, "added_tokens")) by_id[token_id_of(entry.at("id"))] = entry;
    for (const auto& [id, entry] : by_id) {
      if (id > std::max(last_id, size_ - 1) || add(entry) == id) continue;
      refuse(
          "{} has the id {} here, but another with the tokenizer of model.path. Use the model that the adapter was "
          "trained on",
          printable(entry.at("content").get<std::string>()), id);
    }
  });
}

FileTexts TokenizerDraft::changed_files() const {
  FileTexts texts;
  if (!is_changed_) return texts;
  texts["tokenizer.json"] = tokenizer_.dump() + "\n";
  if (!settings_.is_null()) texts["tokenizer_config.json"] = settings_.dump(2) + "\n";
  return texts;
}

}  // namespace pptrain
