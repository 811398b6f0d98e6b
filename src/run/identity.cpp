#include "pptrain/run/identity.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "pptrain/base/json.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/data/dataset.hpp"

namespace pptrain {
namespace {

/// Every other key counts, so that a new one is safe by default. Files count by their content instead of their path.
bool may_change(std::string_view key) {
  constexpr std::array free{"output_dir",      "checkpoint.",      "hardware.",           "model.path",
                            "model.precision", "model.matmul",     "lora.init_from",      "train.epochs",
                            "train.steps",     "train.eval_every", "train.long_examples", "lora.train_tokens"};
  return std::ranges::any_of(free, [&](const char* prefix) { return key.starts_with(prefix); });
}

void add_model_config(const fs::path& file, Identity& identity) {
  read_json_file(file, [&](const Json& config) {
    for (const auto& [name, value] : config.items()) {
      const bool is_irrelevant = name.starts_with('_') || name == "transformers_version" || name == "use_cache";
      if (!is_irrelevant) identity["config.json's " + name] = value.dump();
    }
  });
}

std::string value_or(const Identity& identity, const std::string& key, const std::string& fallback) {
  const auto found = identity.find(key);
  return found == identity.end() ? fallback : found->second;
}

std::string describe_change(const std::string& key, const std::string& before, const std::string& now,
                            const Config& config) {
  if (key == revision_key) {
    return fmt::format(R"(the Hub revision was {0}, and is now {1}; model.path = "{2}@{0}" takes the old one)", before,
                       now, config.model.path.substr(0, config.model.path.find('@')));
  }
  if (key.starts_with(tensor_prefix)) return fmt::format("the {} of model.path has other values", key);
  if (now.empty() || before.empty()) return fmt::format("{} was {}", key, now.empty() ? "removed" : "added");
  if (key == "lora.init_from") return "lora.init_from has other values";
  for (const auto& [table, sources] : {std::pair{"data", &config.data}, {"eval_data", &config.eval_data}}) {
    for (size_t i = 0; i < sources->size(); ++i) {
      if (key != fmt::format("{}.{}", table, i)) continue;
      return fmt::format("{} ({}) gives other examples, so its content, its options or the tokenizer changed", key,
                         (*sources)[i].path.string());
    }
  }
  return fmt::format("{} was {}, and is now {}", key, before, now);
}

}  // namespace

Identity identity_of(const Config& config, ModelFiles& files, const ModelSetup& model) {
  Identity identity = config.settled;
  std::erase_if(identity, [](const auto& entry) { return may_change(entry.first); });
  // The effective values, which may come from lora.init_from.
  identity["lora.rank"] = fmt::format("{}", model.adapter.rank);
  identity["lora.alpha"] = fmt::format("{}", model.adapter.alpha);
  identity["lora.targets"] = fmt::format("{}", fmt::join(model.adapter.targets, ", "));
  add_model_config(config_json_of(files), identity);
  if (!files.revision().empty()) identity[revision_key] = files.revision();
  return identity;
}

std::string changes_between(const Identity& stored, const Identity& current, const Config& config) {
  const Identity defaults =
      config_from_overrides({}).settled;  // for keys that were added after the checkpoint was written
  Identity both = stored;
  both.insert(current.begin(), current.end());
  both.erase("model.matmul");  // the checkpoint's int8 choice is compared instead
  both.erase(current_reading_key);
  std::erase_if(both, [](const auto& entry) { return entry.first.ends_with(hub_commit_suffix); });
  std::vector<std::string> changes;
  bool other_examples = false;
  for (const auto& [key, either] : both) {
    const std::string before = value_or(stored, key, value_or(defaults, key, ""));
    const std::string now = value_or(current, key, "");
    // A folder has no revision, so only its tensors are compared with the Hub's model.
    const bool unknown = (key == revision_key || key.starts_with(tensor_prefix)) && (before.empty() || now.empty());
    if (before == now || unknown) continue;
    changes.push_back(describe_change(key, before, now, config));
    const bool is_set =
        (key.starts_with("data.") || key.starts_with("eval_data.")) && std::ranges::count(key, '.') == 1;
    other_examples = other_examples || (is_set && !before.empty() && !now.empty());
  }
  constexpr size_t most_named = 4;
  return list_some(changes, most_named, "; ") + (other_examples ? legacy_reading_advice(stored, config) : "");
}

std::string legacy_reading_advice(const Identity& stored, const Config& config) {
  if (stored.empty() || stored.contains(current_reading_key) || reads_legacy(config)) return "";
  return fmt::format(
      R"(. The run in output_dir began when pptrain read data by older rules, and {}.reading = "legacy" reads it as before)",
      config.data.size() > 1 ? "data.0" : "data");
}

void require_same_run(const Identity& stored, const Identity& current, const Config& config) {
  if (const std::string changes = changes_between(stored, current, config); !changes.empty())
    refuse_other_run(config, changes);
}

bool shares_revision(const Identity& stored, const Identity& current) {
  return stored.contains(revision_key) && stored.at(revision_key) == value_or(current, revision_key, "");
}

void refuse_other_run(const Config& config, const std::string& difference) {
  refuse(
      "output_dir: {} holds a run that this job would change: {}. Undo the change to continue that run, or choose "
      "another output_dir; lora.init_from = \"{}\" starts there from its adapter",
      config.output_dir.string(), difference, (config.output_dir / "adapter").string());
}

}  // namespace pptrain
