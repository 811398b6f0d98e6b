#include <algorithm>

#include "common.hpp"
#include "pptrain/hub/hub_dataset.hpp"
#include "pptrain/hub/hub_id.hpp"
#include "trainers.hpp"

namespace pptrain {
namespace {

/// What the file says once, for all of its data sets.
struct FactoryData {
  std::string stage;
  fs::path folder;
  Json catalogue;  ///< dataset_info.json; null if the names are those on the Hub
  std::optional<int64_t> most_records;
  DraftTable keys = DraftTable::object();
};

void carry_factory_path(ForeignSettings& set, const FactoryData& all, DraftTable& source) {
  const std::optional<std::string> id = set.text("hf_hub_url");
  const std::optional<std::string> file = set.text("file_name");
  const std::optional<std::string> folder = set.text("folder");
  std::string split = set.text("split").value_or("train");
  if (id) {
    source["path"] = fmt::format("{}{}{}", hub_dataset_prefix, *id, folder ? "/" + *folder : "");
    if (const auto subset = set.text("subset")) source["subset"] = *subset;
  } else if (file) {
    std::error_code absent;
    source["path"] = (all.folder / *file).string();
    split = fs::is_directory(all.folder / *file, absent) ? "all" : "";
  } else {
    refuse("{}hf_hub_url and file_name are both missing. pptrain reads local files and the Hugging Face Hub",
           set.prefix());
  }
  if (all.most_records) split += fmt::format("[:{}]", *all.most_records);
  if (!split.empty()) source["split"] = split;
}

/// LLaMA-Factory reads only the columns that are named, where pptrain would find more by itself.
void carry_factory_columns(ForeignSettings& set, const std::string& stage, DraftTable& source) {
  const bool has_turns = set.text("formatting").value_or("alpaca") != "alpaca";
  const bool has_defaults = !set.has("columns");
  ForeignSettings columns = set.mapping("columns");
  set.take("ranking");  // it must agree with the stage
  if (stage == "pt") {
    source.update({{"format", "text"}, {"long_examples", "split"}});
    carry_column("text", columns.text("prompt").value_or("instruction"), source);
    return columns.finish("");
  }
  const bool pairs = stage == "dpo";
  source["format"] = pairs ? "preference" : has_turns ? "messages" : "alpaca";
  Words ignored;
  const auto carry_optional = [&](const char* theirs, const char* ours) {
    if (!columns.has(theirs)) ignored.emplace_back(ours);
    carry_column(ours, columns.text(theirs), source);
  };
  if (has_turns) {
    carry_column(pairs ? "prompt" : "messages", columns.text("messages").value_or("conversations"), source);
  } else {
    source["as_chat"] = true;
    carry_column("instruction", columns.text("prompt"), source);
    if (!has_defaults) carry_optional("query", "input");
    carry_column("output", columns.text("response"), source);
    carry_optional("history", "history");
  }
  for (const char* name : {"system", "tools"}) carry_optional(name, name);
  for (const char* name : {"chosen", "rejected"}) carry_column(name, columns.text(name), source);
  if (!ignored.empty()) source["ignore_fields"] = ignored;
  for (const char* name : {"images", "videos", "audios"}) columns.note_unless(name, nullptr, text_only_difference);
  columns.finish("");
}

void check_factory_tags(ForeignSettings tags) {
  for (const auto& [key, meaning] : {std::pair("role_tag", "role"),
                                     {"content_tag", "content"},
                                     {"user_tag", "user"},
                                     {"assistant_tag", "assistant"},
                                     {"system_tag", "system"},
                                     {"observation_tag", "tool"},
                                     {"function_tag", "function_call"}}) {
    check_turn_name(tags, key, meaning, tags.text(key).value_or(meaning));
  }
  tags.finish("");
}

DraftTable factory_source(const std::string& name, const FactoryData& all, Draft& draft) {
  if (!all.catalogue.is_null() && !all.catalogue.contains(name)) {
    refuse("the data set {:.100} is not in {}. Add it there", name, (all.folder / "dataset_info.json").string());
  }
  const Json entry = all.catalogue.is_null() ? Json{{"hf_hub_url", name}} : all.catalogue.at(name);
  ForeignSettings set(entry, "dataset_info.json's " + name + ".", draft);
  DraftTable source;
  carry_factory_path(set, all, source);
  source["name"] = name;
  carry_factory_columns(set, all.stage, source);
  check_factory_tags(set.mapping("tags"));
  set.note_unless("num_samples", nullptr, "all records are taken. data.weight takes a share or a multiple of them.");
  set.finish("ms_hub_url om_hub_url file_sha1");
  source.update(all.keys);
  return source;
}

Json read_catalogue(const fs::path& folder) {
  if (folder == "ONLINE") return nullptr;
  constexpr std::string_view remote = "REMOTE:";
  const std::string id = folder.string().starts_with(remote) ? folder.string().substr(remote.size()) : "";
  const fs::path file =
      is_hub_id(id) ? HubDataset(id, "main").download("dataset_info.json") : folder / "dataset_info.json";
  if (std::error_code absent; !fs::exists(file, absent)) {
    refuse(
        "its data sets are defined in {}, which is missing. Run this where you run LLaMA-Factory, or set dataset_dir",
        file.string());
  }
  return read_json_file(file, [](const Json& content) { return Json(content.get<Json::object_t>()); });
}

void carry_factory_chat(ForeignSettings& from, DraftTable& keys) {
  if (const auto name = from.text("template")) carry_template(from, "template", *name, keys);
  if (!from.flag("enable_thinking", true)) {
    keys["template_arguments.enable_thinking"] = false;
    keys["reasoning"] = "drop";
  }
  if (from.flag("train_on_prompt")) keys["train_on"] = "all";
  if (from.flag("mask_history")) keys["train_on"] = "last";
}

}  // namespace

void import_llama_factory_data(ForeignSettings& from, const std::string& stage) {
  const Words trained = comma_separated(from, "dataset");
  if (trained.empty()) return;
  FactoryData all;
  all.stage = stage;
  all.folder = from.text("dataset_dir").value_or("data");
  all.catalogue = read_catalogue(all.folder);
  all.most_records = from.count("max_samples");
  if (stage == "pt") {
    from.take("template");
  } else {
    carry_factory_chat(from, all.keys);
  }
  const double held_out = held_out_share(from, "val_size");
  for (const std::string& name : trained) {
    DraftTable source = factory_source(name, all, from.draft());
    if (held_out != 0) source["eval_fraction"] = held_out;
    from.draft().add_source(true, source);
  }
  for (const std::string& name : comma_separated(from, "eval_dataset")) {
    from.draft().add_source(false, factory_source(name, all, from.draft()));
  }
  for (const auto& [key, usual] : {std::pair("mix_strategy", Json("concat")), {"interleave_probs", Json()}}) {
    from.note_unless(key, usual, "an epoch goes once through each set. data.weight changes that.");
  }
}

}  // namespace pptrain
