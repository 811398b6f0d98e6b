#include "repository.hpp"

#include <algorithm>

#include "hub_names.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/formats/yaml.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

constexpr const char* card_name = "README.md";
constexpr const char* without_card = "name its files with a glob, which ignores the card";

bool has_file(const Repository& repository, const std::string& name) {
  return std::ranges::binary_search(repository.files, name);
}

Json configs_in_card(const Repository& repository) {
  if (!has_file(repository, card_name)) return nullptr;
  const fs::path card = repository.open(card_name);
  return field(parse_yaml(front_matter_of(card).value_or(""), card.string()), "configs");
}

/// YAML takes a name such as 2024 for a number.
std::string name_in(const Json& name) { return name.is_number() ? name.dump() : name.get<std::string>(); }

const Json& chosen_config(const Json& configs, const DataSource& source) {
  FileNames names;
  std::vector<const Json*> chosen;
  for (const Json& config : configs.get_ref<const Json::array_t&>()) {
    const std::string& name = names.emplace_back(name_in(config.at("config_name")));
    const bool is_default = configs.size() == 1 || name == "default" || field(config, "default") == true;
    if (source.subset.empty() ? is_default : name == source.subset) chosen.push_back(&config);
  }
  if (chosen.size() == 1) return *chosen.front();
  refuse(R"({} has no {}. Set data.subset to one of {})", source.path.string(),
         source.subset.empty() ? "default subset" : fmt::format("subset \"{}\"", source.subset),
         printable(list_some(names, 30, ", ")));
}

/// A card can tell `datasets` to read other rows or columns than the files show.
void check_reading_options(const Json& config, const DataSource& source) {
  for (const char* option : {"field", "names", "column_names", "header", "skiprows", "skipfooter", "nrows", "usecols",
                             "columns", "filters", "sample_by", "quotechar", "quoting", "escapechar", "comment"}) {
    if (!config.contains(option)) continue;
    refuse("the card of {} sets {}, which pptrain does not follow. To read the files as they are, {}",
           source.path.string(), option, without_card);
  }
}

Split split_from_globs(const std::string& name, const Json& globs, const std::string& folder,
                       const Repository& repository, const DataSource& source) {
  Split split{name, {}};
  for (const std::string glob : globs.is_array() ? globs : Json::array({globs})) {
    const FileNames found = data_matching(repository.files, folder + glob);
    // Only a wildcard may match nothing. A split without files is refused when it is chosen.
    if (found.empty() && glob.find_first_of("*[") == std::string::npos) return {name, {}};
    split.files.insert(split.files.end(), found.begin(), found.end());
    if (split.files.size() > 100 * repository.files.size()) {
      refuse("the card of {} names the same files over and over. Repair it, or {}", source.path.string(), without_card);
    }
  }
  return split;
}

std::vector<Split> splits_of_config(const Json& config, const Repository& repository, const DataSource& source) {
  check_reading_options(config, source);
  const Json& data_dir = field(config, "data_dir");
  std::string folder = data_dir.is_null() ? "" : (fs::path(name_in(data_dir)) / "").lexically_normal().string();
  if (folder == ".") folder.clear();
  const Json& files = field(config, "data_files");
  if (files.is_null()) return splits_by_name(repository.files, folder);
  if (!files.is_array() || files.empty() || !files.front().is_object()) {
    return {split_from_globs("train", files, folder, repository, source)};
  }
  std::vector<Split> splits;
  for (const Json& entry : files) {
    splits.push_back(split_from_globs(name_in(entry.at("split")), entry.at("path"), folder, repository, source));
  }
  return splits;
}

/// Such a folder may also hold the cache files of `map`, so only its state tells which files count.
Split saved_split(const std::string& name, const std::string& folder, const Repository& repository,
                  const DataSource& source) {
  const auto require = [&](const std::string& file) {
    if (has_file(repository, folder + file)) return folder + file;
    refuse("{} lacks {}. Copy all that save_to_disk wrote", source.path.string(), printable(folder + file));
  };
  const FileNames listed = read_json_file(repository.open(require("state.json")), [](const Json& state) {
    FileNames names;
    for (const Json& file : state.at("_data_files")) names.push_back(file.at("filename"));
    return names;
  });
  Split split{name, {}};
  std::ranges::transform(listed, std::back_inserter(split.files), require);
  return split;
}

std::vector<Split> splits_without_configs(const Repository& repository, const DataSource& source) {
  // The Hub's conversions to Parquet have no card, and a folder for each subset.
  const std::string folder = source.subset.empty() ? "" : source.subset + "/";
  if (has_file(repository, folder + "dataset_dict.json")) {
    std::vector<Split> splits;
    const auto names_of = [](const Json& saved) { return saved.at("splits").get<FileNames>(); };
    for (const std::string& name : read_json_file(repository.open(folder + "dataset_dict.json"), names_of)) {
      splits.push_back(saved_split(name, folder + name + "/", repository, source));
    }
    return splits;
  }
  if (has_file(repository, folder + "state.json") && has_file(repository, folder + "dataset_info.json")) {
    return {saved_split("train", folder, repository, source)};
  }
  std::vector<Split> splits = splits_by_name(repository.files, folder);
  if (!splits.empty() || source.subset.empty()) return splits;
  if (source.subset == "default") return splits_by_name(repository.files, "");
  refuse(R"({} has no subset "{}": no card lists subsets, and no folder has that name. Remove data.subset)",
         source.path.string(), source.subset);
}

}  // namespace

bool describes_itself(const fs::path& folder) {
  std::error_code told_when_listed;
  const auto has = [&](const char* name) { return fs::is_regular_file(folder / name, told_when_listed); };
  if (has("dataset_dict.json") || (has("state.json") && has("dataset_info.json"))) return true;
  return has(card_name) && front_matter_of(folder / card_name);
}

std::vector<Split> splits_of(const Repository& repository, const DataSource& source) {
  const Json configs = configs_in_card(repository);
  std::vector<Split> splits;
  try {
    splits = configs.empty() ? splits_without_configs(repository, source)
                             : splits_of_config(chosen_config(configs, source), repository, source);
  } catch (const Json::exception& error) {
    refuse("the configs in the card of {} are not as the Hub defines them ({}). Repair {}, or {}", source.path.string(),
           printable(reason_of(error)), card_name, without_card);
  }
  if (!splits.empty()) return splits;
  const bool has_script = std::ranges::any_of(repository.files, [](const auto& file) { return file.ends_with(".py"); });
  refuse("{} has no data files. {}", source.path.string(),
         has_script ? "pptrain runs no loading script, but the Hub may have the data as NAME@refs/convert/parquet"
                    : "Check data.path");
}

}  // namespace pptrain
