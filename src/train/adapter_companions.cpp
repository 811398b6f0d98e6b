#include "adapter_companions.hpp"

#include <regex>

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/text/tokenizer_files.hpp"

namespace pptrain {
namespace {

/// Jinja lines for the start of a template, which make the training's template arguments its defaults.
std::string as_template_defaults(const std::string& arguments) {
  static const std::regex variable("[A-Za-z_][A-Za-z0-9_]*");
  const nlohmann::ordered_json values = nlohmann::ordered_json::parse(arguments);
  std::string lines;
  for (const auto& [name, value] : values.items()) {
    // JSON is valid Jinja except for null, and TOML has no null.
    if (std::regex_match(name, variable))
      lines += fmt::format("{{% set {0} = {0} if {0} is defined else {1} %}}\n", name, value.dump());
  }
  return lines;
}

}  // namespace

FileTexts adapter_companions(ModelFiles& files, const ModelSetup& model, const Dataset& dataset,
                             const TokenUsage& usage) {
  const Tokenizer* tokenizer = usage.tokenizer();
  FileTexts texts = tokenizer ? portable_tokenizer_files(files) : stored_tokenizer_files(files);
  texts[adapter_config_name] = adapter_config_text(files, model.spec, model.adapter);
  if (!tokenizer) return texts;
  ChatTemplates templates = tokenizer->settings().templates;
  const NamedSet& leader = dataset.leading_set();
  if (leader.own_template) templates = {leader.own_template, {}};
  const std::string defaults = as_template_defaults(leader.source.template_arguments);
  if (templates.usual && (leader.own_template || !defaults.empty())) {
    texts["chat_template.jinja"] = *(templates.usual = defaults + *templates.usual);
    texts.erase(tool_template_file);
    if (templates.with_tools) texts[tool_template_file] = defaults + *templates.with_tools;
  }
  // Running a template takes Python, which only a run on chats may count on.
  const bool has_chats = std::ranges::any_of(dataset.sets, [](const NamedSet& set) { return set.report.chats > 0; });
  std::vector<int32_t> stops = stop_tokens(files, *tokenizer, has_chats ? templates : ChatTemplates{});
  std::ranges::copy(usage.terminators(), std::back_inserter(stops));
  texts[generation_config_file] = generation_config_text(files, stops);
  return texts;
}

}  // namespace pptrain
