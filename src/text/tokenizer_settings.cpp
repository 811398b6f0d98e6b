#include <charconv>

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {
namespace {

void add_special_tokens(const Json& config, TokenizerSettings& settings) {
  for (const auto& [name, value] : config.items()) {
    const Json& text = value.is_object() ? field(value, "content") : value;
    if (name.ends_with("_token") && text.is_string()) settings.special_tokens.emplace(name, text);
  }
}

ChatTemplates templates_in(const Json& given) {
  if (given.is_string()) return {given.get<std::string>(), {}};
  ChatTemplates templates;
  for (const Json& named : given) {
    if (field(named, "name") == "default") templates.usual = named.at("template").get<std::string>();
    if (field(named, "name") == "tool_use") templates.with_tools = named.at("template").get<std::string>();
  }
  return templates;
}

/// In the form that tokenizer.json has them.
Json added_tokens_in(const Json& config) {
  Json added = Json::array();
  for (const auto& [key, entry] : field(config, "added_tokens_decoder").items()) {
    int32_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      refuse("added_tokens_decoder has a key that is no id. Repair the file, or download it again");
    }
    added.emplace_back(entry)["id"] = id;
  }
  return added;
}

}  // namespace

TokenizerSettings read_tokenizer_settings(ModelFiles& files) {
  TokenizerSettings settings;
  if (const auto path = files.find("tokenizer_config.json")) {
    read_json_file(*path, [&](const Json& config) {
      add_special_tokens(config, settings);
      settings.templates = templates_in(field(config, "chat_template"));
      settings.class_name = field_or<std::string>(config, "tokenizer_class", "");
      settings.added_tokens_json = added_tokens_in(config).dump();
      settings.legacy = field_or(config, "legacy", false);
      if (const Json& prefix = field(config, "add_prefix_space"); !prefix.is_null()) {
        settings.add_prefix_space = prefix.get<bool>();
      }
    });
  }
  settings.class_name = read_json_file(config_json_of(files), [&](const Json& config) {
    return tokenizer_class_for(field_or<std::string>(config, "model_type", ""), settings.class_name);
  });
  settings.stop_tokens = configured_stop_tokens(files);
  if (const auto path = files.find("special_tokens_map.json")) {
    read_json_file(*path, [&](const Json& tokens) { add_special_tokens(tokens, settings); });
  }
  if (const auto path = files.find("chat_template.jinja")) settings.templates = {read_chat_template(*path), {}};
  if (const auto path = files.find(tool_template_file)) settings.templates.with_tools = read_chat_template(*path);
  return settings;
}

}  // namespace pptrain
