#include "pptrain/text/tokenizer_files.hpp"

#include <algorithm>

#include "pptrain/base/json.hpp"
#include "pptrain/text/chat.hpp"
#include "tokenizer_class.hpp"

namespace pptrain {
namespace {

Json content_of(const std::optional<fs::path>& file) {
  return file ? read_json_file(*file, [](Json whole) { return whole; }) : Json::object();
}

void add_once(int32_t token, std::vector<int32_t>& tokens) {
  if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
}

/// A multimodal model may have it only for its text model.
const Json& token_setting(const Json& config, const char* name) {
  return field(field(config, name).is_null() ? field(config, "text_config") : config, name);
}

std::optional<int32_t> terminator_of(const Tokenizer& tokenizer, const ChatTemplates& templates) {
  const ChatJson exchange = ChatJson::array({chat_message("user", "Hi"), chat_message("assistant", "Hello")});
  const RenderedChat chat =
      ChatRenderer(tokenizer, templates, today()).render(std::array{chat_request(exchange, nullptr)})[0];
  if (chat.answers.empty()) return std::nullopt;
  const std::string answer = chat.text.substr(0, chat.answers[0].end);
  const auto ends_answer = [&](const std::string& token) { return answer.ends_with(token); };
  if (std::ranges::none_of(tokenizer.added_tokens(), ends_answer)) return std::nullopt;
  return tokenizer.encode(answer).ids.back();
}

}  // namespace

std::vector<int32_t> configured_stop_tokens(ModelFiles& files) {
  std::vector<int32_t> stops;
  for (const auto& file : {files.find(generation_config_file), std::optional(config_json_of(files))}) {
    if (!file) continue;
    // One id or a list of them; a number is a range of one.
    read_json_file(*file, [&](const Json& config) {
      for (const Json& id : token_setting(config, "eos_token_id")) add_once(id, stops);
    });
  }
  return stops;
}

bool AdaptedFiles::is_adapters(const std::string& file) const {
  // A template of the data's own has replaced the model's one for tools too.
  if (file == tool_template_file) return in_adapter("tokenizer.json") || in_adapter("chat_template.jinja");
  return (file == generation_config_file || std::ranges::count(tokenizer_file_names, file) > 0) && in_adapter(file);
}

std::optional<fs::path> AdaptedFiles::in_adapter(const std::string& file) const {
  return fs::exists(adapter_ / file) ? std::optional(adapter_ / file) : std::nullopt;
}

FileTexts stored_tokenizer_files(ModelFiles& files) {
  FileTexts texts;
  const auto copy = [&](const char* name) {
    if (const auto source = files.find_local(name)) texts[name] = read_file(*source);
  };
  std::ranges::for_each(tokenizer_file_names, copy);
  copy(tool_template_file);
  return texts;
}

FileTexts portable_tokenizer_files(ModelFiles& files) {
  FileTexts texts = stored_tokenizer_files(files);
  // transformers chooses a class by the model's type and name, and most classes rebuild the tokenizer in their own way.
  // So the file says what the training did, and the config names the class that only reads it.
  read_json_file(files.find("tokenizer.json").value(), [&](const Json& stored) {
    Json effective = stored;
    load_as_transformers(read_tokenizer_settings(files), effective);
    if (effective != stored) texts["tokenizer.json"] = effective.dump() + "\n";
  });
  Json config = content_of(files.find("tokenizer_config.json"));
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  config.erase("auto_map");
  texts["tokenizer_config.json"] = config.dump(2) + "\n";
  return texts;
}

std::vector<int32_t> stop_tokens(ModelFiles& files, const Tokenizer& tokenizer, const ChatTemplates& templates) {
  std::vector<int32_t> stops = configured_stop_tokens(files);
  if (const auto& special = tokenizer.settings().special_tokens; special.contains("eos_token")) {
    if (const Encoding end = tokenizer.encode(special.at("eos_token")); end.ids.size() == 1)
      add_once(end.ids[0], stops);
  }
  if (const auto terminator = templates.usual ? terminator_of(tokenizer, templates) : std::nullopt)
    add_once(*terminator, stops);
  return stops;
}

std::string generation_config_text(ModelFiles& files, const std::vector<int32_t>& stops) {
  Json config = content_of(files.find(generation_config_file));
  const Json model = content_of(config_json_of(files));
  for (const char* name : {"bos_token_id", "pad_token_id"}) {
    if (const Json& id = token_setting(model, name); !id.is_null()) config.emplace(name, id);
  }
  config.erase("_from_model_config");  // with it, transformers may go back to config.json's end token
  std::vector<int32_t> all = configured_stop_tokens(files);
  for (const int32_t token : stops) add_once(token, all);
  if (!all.empty()) config["eos_token_id"] = all.size() == 1 ? Json(all[0]) : Json(all);
  return config.dump(2) + "\n";
}

}  // namespace pptrain
