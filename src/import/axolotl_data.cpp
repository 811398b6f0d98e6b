#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "common.hpp"
#include "pptrain/hub/hub_id.hpp"
#include "trainers.hpp"

namespace pptrain {
namespace {

/// What the file says once, for all of its data sets.
struct AxolotlData {
  bool pairs = false;
  bool train_on_inputs = false;
  std::string long_examples;
  double held_out = 0;
  DraftTable chat = DraftTable::object();  ///< the keys for sets that go through a chat template
};

/// A data set's own template overrules the file's.
void carry_axolotl_template(ForeignSettings& from, DraftTable& source) {
  const std::string name = from.text("chat_template").value_or("");
  if (const auto jinja = from.text("chat_template_jinja")) {
    if (jinja->find('{') == std::string::npos) {
      source["chat_template"] = *jinja;
    } else {
      from.note("chat_template_jinja",
                "the model's own chat template is used. Save yours as a file, and name that in data.chat_template.");
    }
  } else if (!name.empty()) {
    source.erase("chat_template");
    if (name != "tokenizer_default") carry_template(from, "chat_template", name, source);
  }
}

void check_axolotl_turns(ForeignSettings& set) {
  for (const std::string part : {"role", "content"}) {
    const std::string key = "message_field_" + part;
    check_turn_name(set, key, part, set.text(key).value_or(part));
  }
  ForeignSettings properties = set.mapping("message_property_mappings");
  for (const std::string& key : properties.keys()) check_turn_name(properties, key, key, properties.text(key).value());
  ForeignSettings roles = set.mapping("roles");
  for (const std::string& role : roles.keys()) {
    for (const std::string& name : roles.words(role)) check_turn_name(roles, role, role, name);
  }
  for (const char* key : {"train_on_eos", "train_on_eot"}) {
    set.note_unless(key, "turn", "pptrain trains the terminator of each answer that it trains.");
  }
  const auto is_assistant = [](const std::string& role) { return is_among(role, "assistant gpt"); };
  if (!std::ranges::all_of(set.words("roles_to_train"), is_assistant)) {
    set.note("roles_to_train", R"(only the assistant's turns are trained. data.train_on = "all" trains every turn.)");
  }
  for (const char* key : {"field_thinking", "template_thinking_key"}) {
    if (is_among(set.peek(key).dump(), R"("reasoning_content" "reasoning" "thinking")")) set.take(key);
  }
}

/// Axolotl takes `format` for records with an input, and `no_input_format` for the others.
void carry_own_prompt(ForeignSettings type, DraftTable& source) {
  const std::optional<std::string> input = type.text("field_input");
  const std::string with_input = type.text("format").value_or("{instruction} {input} ");
  const std::string without_input = type.text("no_input_format").value_or("{instruction} ");
  const bool has_input = with_input.find("{input}") != std::string::npos && input;
  if (with_input != without_input) {
    type.note(has_input ? "no_input_format" : "format",
              fmt::format("all records get the prompt of {}.", has_input ? "format" : "no_input_format"));
  }
  std::string prompt = has_input ? with_input : without_input;
  boost::replace_all(prompt, "{input}", "{" + input.value_or("input") + "}");
  boost::replace_all(prompt, "{instruction}", "{" + type.text("field_instruction").value_or("instruction") + "}");
  source["prompt_format"] = prompt;
  source["completion_format"] = "{" + type.text("field_output").value_or("output") + "}";
  carry_column("system", type.text("field_system"), source);
  type.finish("");
}

void carry_axolotl_pairs(ForeignSettings& set, DraftTable& source) {
  source["format"] = "preference";
  const Json type = set.take("type");
  if (!type.is_string() || !is_among(type, "chat_template.default chat_template.argilla_chat")) {
    set.note("type",
             "pptrain finds the prompt and the answers by their usual names, and writes them with the chat template.");
  }
  const std::optional<std::string> turns = set.text("field_messages");
  carry_column("prompt", type == "chat_template.default" ? turns.value_or("messages") : turns, source);
  carry_column("chosen", set.text("field_chosen"), source);
  carry_column("rejected", set.text("field_rejected"), source);
}

/// Returns whether the records go through a chat template.
bool carry_axolotl_type(ForeignSettings& set, DraftTable& source) {
  if (set.peek("type").is_object()) {
    carry_own_prompt(set.mapping("type"), source);
    return false;
  }
  const std::string type = set.text("type").value_or("");
  if (type == "chat_template") {
    source["format"] = "messages";
    carry_column("messages", set.text("field_messages"), source);
    carry_column("tools", set.text("field_tools"), source);
    return true;
  }
  if (type == "alpaca") {
    source.update({{"format", "alpaca"}, {"as_chat", false}});
  } else if (type == "completion") {
    source.update({{"format", "text"}, {"long_examples", "split"}});
    carry_column("text", set.text("field"), source);
  } else if (type.empty()) {
    source["format"] = "tokens";
  } else {
    set.note("type",
             fmt::format("pptrain does not know {}, and goes by the records' fields. `pptrain data` shows the result.",
                         type));
    return true;
  }
  return false;
}

/// A path is local if it exists, or could not be the name of a data set.
Words axolotl_paths(ForeignSettings& set) {
  std::string path = set.text("path").value_or("");
  Words files = set.words("data_files");
  if (path.empty() && files.empty()) refuse("a data set has no path. Name it");
  std::error_code absent;
  const bool on_hub = is_hub_id(path) && !fs::exists(path, absent) &&
                      !is_among(path, "*.json* *.csv *.tsv *.parquet *.arrow *.txt *.gz *.zst");
  if (!on_hub) {
    if (path.find("://") != std::string::npos)
      set.note("path", "pptrain reads local files and the Hub. Download the data first.");
    return files.empty() ? Words{path} : files;
  }
  path.insert(0, hub_dataset_prefix);
  if (const auto revision = set.text("revision")) path += "@" + boost::replace_all_copy(*revision, "/", "%2F");
  for (std::string& file : files) file.insert(0, path + "/");
  return files.empty() ? Words{path} : files;
}

/// Files that are named one by one all count, and `datasets` calls them "train".
void carry_axolotl_split(ForeignSettings& set, bool names_files, size_t paths, DraftTable& source) {
  std::string split = set.text("split").value_or("");
  const std::optional<std::string> subset = set.text("name");
  if (!names_files) {
    if (subset) source["subset"] = *subset;
  } else {
    split.erase(0, split.find('['));
    if (!split.empty() && paths > 1) set.note("split", "the slice is taken of each file.");
  }
  if (!split.empty()) source["split"] = split;
}

void carry_axolotl_set(ForeignSettings& set, const AxolotlData& all, bool trained) {
  const bool lists_files = set.has("data_files");
  const Words paths = axolotl_paths(set);
  std::error_code absent;
  const bool names_files = lists_files || (!paths[0].starts_with(hub_dataset_prefix) &&
                                           fs::path(paths[0]).has_extension() && !fs::is_directory(paths[0], absent));
  DraftTable source{{"path", ""}};
  carry_axolotl_split(set, names_files, paths.size(), source);
  if (all.pairs) carry_axolotl_pairs(set, source);
  if (all.pairs || carry_axolotl_type(set, source)) {
    source.update(all.chat);
    carry_axolotl_template(set, source);
    check_axolotl_turns(set);
  }
  if (all.train_on_inputs && !all.pairs) source["train_on"] = "all";
  source.emplace("long_examples", all.long_examples);
  if (trained && all.held_out != 0) source["eval_fraction"] = all.held_out;
  set.finish("ds_type trust_remote_code preprocess_shards", "drop_system_message split_thinking");
  for (const std::string& path : paths) {
    source["path"] = path;
    set.draft().add_source(trained, source);
  }
}

std::string axolotl_long_examples(ForeignSettings& from) {
  const std::string strategy = from.text("excess_length_strategy").value_or("drop");
  if (!is_among(strategy, "drop truncate raise")) refuse("excess_length_strategy must be drop, truncate or raise");
  return strategy == "drop" ? strategy : strategy == "raise" ? "refuse" : "cut";
}

}  // namespace

void import_axolotl_data(ForeignSettings& from, bool pairs) {
  AxolotlData all;
  all.pairs = pairs;
  all.train_on_inputs = from.flag("train_on_inputs");
  all.long_examples = axolotl_long_examples(from);
  all.held_out = held_out_share(from, "val_set_size");
  carry_axolotl_template(from, all.chat);
  ForeignSettings arguments = from.mapping("chat_template_kwargs");
  for (const std::string& name : arguments.keys()) {
    if (is_among(name, "*[!a-zA-Z0-9_]*") || name.empty() || arguments.peek(name).is_structured()) continue;
    all.chat["template_arguments." + name] = arguments.take(name);
  }
  arguments.finish("");
  for (ForeignSettings& set : from.mappings("datasets")) carry_axolotl_set(set, all, true);
  for (ForeignSettings& set : from.mappings("test_datasets")) carry_axolotl_set(set, all, false);
  if (from.has("pretraining_dataset"))
    refuse(
        "pretraining_dataset is streamed, which pptrain does not do. Name it under datasets, with `type: completion`");
}

}  // namespace pptrain
