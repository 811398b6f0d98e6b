#include "pptrain/formats/json.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {
namespace {

void add_special_tokens(const Json& config, TokenizerSettings& settings) {
  for (const auto& [name, value] : config.items()) {
    const Json& text = value.is_object() ? field(value, "content") : value;
    if (name.ends_with("_token") && text.is_string()) settings.special_tokens.emplace(name, text);
  }
}

std::optional<std::string> default_template(const Json& templates) {
  if (templates.is_string()) return templates.get<std::string>();
  for (const Json& named : templates) {
    if (field(named, "name") == "default") return named.at("template").get<std::string>();
  }
  return std::nullopt;
}

std::optional<std::string> llama_prepend_scheme(const Json& config) {
  if (!field_or<std::string>(config, "tokenizer_class", "").starts_with("LlamaTokenizer")) return std::nullopt;
  if (!field_or(config, "add_prefix_space", true)) return "never";
  return field_or(config, "legacy", false) ? "always" : "first";
}

}  // namespace

TokenizerSettings read_tokenizer_settings(ModelFiles& files) {
  TokenizerSettings settings;
  if (const auto path = files.find("tokenizer_config.json")) {
    read_json_file(*path, [&](const Json& config) {
      add_special_tokens(config, settings);
      settings.chat_template = default_template(field(config, "chat_template"));
      settings.llama_prepend_scheme = llama_prepend_scheme(config);
    });
  }
  if (const auto path = files.find("special_tokens_map.json")) {
    read_json_file(*path, [&](const Json& tokens) { add_special_tokens(tokens, settings); });
  }
  if (const auto path = files.find("chat_template.jinja")) settings.chat_template = read_file(*path);
  return settings;
}

}  // namespace pptrain
