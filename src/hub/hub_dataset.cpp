#include "pptrain/hub/hub_dataset.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <regex>

#include "cached_repository.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/hub/hub_id.hpp"

namespace pptrain {
namespace {

constexpr int tree_format = 1;
constexpr size_t longest_address = 4096;

/// Names from users and servers become paths in the cache, so they must not lead out of it.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && path.is_relative() && std::ranges::count(path, "..") == 0 &&
         std::ranges::none_of(name, [](unsigned char letter) { return std::iscntrl(letter) != 0; });
}

HubSettings dataset_settings(bool offline) {
  HubSettings settings = read_hub_settings();
  settings.offline = settings.offline || offline;
  return settings;
}

void require_network(const HubSettings& settings, const std::string& missing) {
  if (!settings.offline) return;
  refuse("{} is not in the cache {}, and HF_HUB_OFFLINE is set. Run `pptrain fetch` where there is internet", missing,
         settings.cache.string());
}

/// In the form in which huggingface_hub caches a listing, as trees/COMMIT.json.
Json cached_form_of(const Json& entries) {
  Json files = Json::object();
  for (const Json& entry : entries) {
    if (field(entry, "type") != "file" || !field(entry, "path").is_string()) continue;
    Json& file = files[entry.at("path").get<std::string>()];
    file = {{"size", field(entry, "size")}, {"blob_id", field(entry, "oid")}};
    if (const Json& large = field(entry, "lfs"); large.is_object()) {
      file["lfs_sha256"] = field(large, "oid");
      file["lfs_size"] = field(large, "size");
    }
    if (entry.contains("xetHash")) file["xet_hash"] = entry.at("xetHash");
  }
  return {{"format_version", tree_format}, {"files", files}};
}

/// Null if it is missing, damaged or of another version.
Json read_tree(const fs::path& file) {
  if (!fs::exists(file)) return {};
  const Json tree = Json::parse(read_file(file), nullptr, false);
  return field(tree, "format_version") == tree_format && field(tree, "files").is_object() ? tree : Json();
}

}  // namespace

std::optional<DatasetAddress> parse_dataset_address(const std::string& text) {
  if (!text.starts_with("hf://")) return std::nullopt;
  // Only these revisions have slashes that are not escaped.
  static const std::regex form(std::string(hub_dataset_prefix) +
                               R"(([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*?)/?)?)");
  std::smatch parts;
  if (text.size() <= longest_address && std::regex_match(text, parts, form) && is_hub_id(parts.str(1))) {
    DatasetAddress address{parts.str(1), parts[2].matched ? parts.str(2) : "main", parts.str(3)};
    boost::ireplace_all(address.revision, "%2F", "/");
    if (address.revision == "~parquet") address.revision = "refs/convert/parquet";
    if (stays_inside(address.revision)) return address;
  }
  refuse("data.path: {:.200} is no data set on the Hub. Write it as hf://datasets/OWNER/NAME", text);
}

HubDataset::HubDataset(std::string id, const std::string& revision, bool offline)
    : id_(std::move(id)), offline_(offline) {
  const HubSettings settings = dataset_settings(offline_);
  const HubRepository repository{HubRepository::Kind::dataset, id_};
  const CachedRepository cache(settings, repository);
  note_progress("asking the Hub for the files of " + id_);
  commit_ = is_full_commit(revision) ? revision : cache.commit_of(revision);
  if (commit_.empty()) {
    require_network(settings, "the data set " + id_);
    commit_ = ask_commit(settings, repository, revision);
    make_folder(cache.snapshot(commit_));  // huggingface_hub takes a ref without one for damage
    cache.note(fs::path("refs") / revision, commit_);
  }
  folder_ = cache.snapshot(commit_);

  const fs::path tree_name = "trees/" + commit_ + ".json";
  Json tree = read_tree(cache.folder() / tree_name);
  if (tree.is_null()) {
    require_network(settings, fmt::format("the list of the files of {}@{}", id_, commit_));
    tree = cached_form_of(ask_tree(settings, repository, commit_));
    cache.note(tree_name, tree.dump(1));
  }
  for (const auto& [name, file] : tree.at("files").items()) {
    if (stays_inside(name)) files_.push_back(name);
  }
}

fs::path HubDataset::download(const std::string& file) const {
  fs::path link = folder_ / file;
  if (fs::exists(link)) return link;
  const HubSettings settings = dataset_settings(offline_);
  const HubRepository repository{HubRepository::Kind::dataset, id_};
  require_network(settings, fmt::format("{} of {}", file, id_));
  note_progress("asking the Hub for " + file);
  const HubAnswer answer = ask_hub(settings, repository, commit_, file);
  if (answer.kind != HubAnswer::Kind::found) {
    refuse("the Hub has no {} in {}. Check the data set's name, HF_ENDPOINT and any proxy", file, id_);
  }
  CachedRepository(settings, repository).store(answer.download, link);
  return link;
}

}  // namespace pptrain
