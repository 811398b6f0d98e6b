#include "source_files.hpp"

#include <algorithm>
#include <set>

#include "hub_names.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/hub/hub_dataset.hpp"
#include "pptrain/hub/hub_id.hpp"
#include "pptrain/text/unicode.hpp"
#include "repository.hpp"
#include "splits.hpp"

namespace pptrain {
namespace {

const Split* usual_split(const std::vector<Split>& splits, bool trained) {
  for (const auto& [word, kind] : split_words) {
    const auto found = std::ranges::find(splits, word, &Split::name);
    if (found != splits.end() && (kind == "train") == trained) return &*found;
  }
  const auto is_held_out = [&](const auto& entry) {
    return entry.second != "train" && has_word(splits[0].name, entry.first);
  };
  return splits.size() == 1 && !(trained && std::ranges::any_of(split_words, is_held_out)) ? splits.data() : nullptr;
}

FileNames files_of_chosen_split(const std::vector<Split>& splits, const DataSource& source, bool trained) {
  const auto named = std::ranges::find(splits, source.split, &Split::name);
  const Split* chosen = named == splits.end() ? nullptr : &*named;
  if (source.split.empty()) chosen = usual_split(splits, trained);
  FileNames names;
  FileNames files;
  for (const Split& split : splits) {
    names.push_back(split.name);
    if (chosen ? &split != chosen : source.split != "all") continue;
    if (split.files.empty()) {
      refuse(R"({} lacks the files of its split "{}". Copy the whole data set, or name the files with a glob)",
             source.path.string(), printable(split.name));
    }
    files.insert(files.end(), split.files.begin(), split.files.end());
  }
  if (!files.empty()) return files;
  refuse(R"({} has no split "{}". Set data.split to one of {})", source.path.string(),
         source.split.empty() ? (trained ? "train" : "validation") : source.split,
         printable(list_some(names, 30, ", ")));
}

/// Repositories often hold the same data in two formats. Like `datasets`, this takes the more frequent one. What has no
/// known type stays, to be refused.
void keep_main_type(FileNames& files) {
  constexpr std::array by_preference{FileType::parquet, FileType::arrow, FileType::json, FileType::csv, FileType::text};
  const FileType main = std::ranges::max(by_preference, {}, [&](FileType type) {
    return std::ranges::count_if(files, [&](const std::string& file) { return type_by_extension(file) == type; });
  });
  std::erase_if(files, [&](const std::string& file) { return type_by_extension(file).value_or(main) != main; });
}

FileNames files_in_repository(const Repository& repository, const DataSource& source, bool trained) {
  FileNames files = files_of_chosen_split(splits_of(repository, source), source, trained);
  keep_main_type(files);
  check_one_type({files.begin(), files.end()}, source.path);
  return files;
}

SourceFiles as_source_files(const fs::path& folder, const FileNames& all, const FileNames& chosen) {
  SourceFiles files;
  for (const std::string& name : chosen) files.read.push_back(folder / name);
  const std::set<std::string> read(chosen.begin(), chosen.end());
  std::ranges::copy_if(all, std::back_inserter(files.left_out), [&](const std::string& name) {
    return !read.contains(name) && !name.starts_with('.') && looks_like_data(name, false);
  });
  return files;
}

void require_no_subset(const DataSource& source) {
  if (source.subset.empty()) return;
  refuse("{} names files, and data.subset is for a whole data set. Remove it, or name the data set's folder",
         source.path.string());
}

SourceFiles list_repository_folder(const DataSource& source, bool trained) {
  Repository repository{{}, [&](const std::string& name) { return source.path / name; }};
  for (const fs::path& file : files_below(source.path))
    repository.files.push_back(file.lexically_relative(source.path));
  std::ranges::sort(repository.files);
  return as_source_files(source.path, repository.files, files_in_repository(repository, source, trained));
}

/// As for a local file or glob.
FileNames files_named_on_hub(const HubDataset& dataset, const std::string& pattern, const DataSource& source) {
  require_no_subset(source);
  const bool is_file = std::ranges::binary_search(dataset.files(), pattern);
  const FileNames matched = is_file ? FileNames{pattern} : data_matching(dataset.files(), pattern);
  if (matched.empty()) {
    refuse("no file matches {}. The data set has {}", source.path.string(),
           printable(list_some(dataset.files(), 10, ", ")));
  }
  const std::vector<fs::path> chosen = files_of_split({matched.begin(), matched.end()}, source, SplitUse::as_matched);
  return {chosen.begin(), chosen.end()};
}

SourceFiles list_on_hub(const DatasetAddress& address, const DataSource& source, bool trained,
                        const HubAccess& access) {
  const std::string start = address.id + "@";
  const bool is_pinned = access.pinned.starts_with(start) && !is_full_commit(address.revision);
  const HubDataset dataset(address.id, is_pinned ? access.pinned.substr(start.size()) : address.revision,
                           access.offline);
  std::string folder = address.path.empty() ? "" : address.path + "/";
  Repository repository{{}, [&](const std::string& name) { return dataset.download(folder + name); }};
  for (const std::string& file : dataset.files()) {
    if (file.starts_with(folder)) repository.files.push_back(file.substr(folder.size()));
  }
  if (repository.files.empty()) folder.clear();
  const FileNames chosen = repository.files.empty() ? files_named_on_hub(dataset, address.path, source)
                                                    : files_in_repository(repository, source, trained);
  std::ranges::for_each(chosen, repository.open);
  SourceFiles files = as_source_files(dataset.folder() / folder, repository.files, chosen);
  files.commit = start + dataset.commit();
  files.folder = dataset.folder();
  return files;
}

}  // namespace

SourceFiles list_data_files(const DataSource& source, bool trained, const HubAccess& access) {
  if (const auto address = parse_dataset_address(source.path)) return list_on_hub(*address, source, trained, access);
  std::error_code told_when_opened;
  const bool is_folder = fs::is_directory(source.path, told_when_opened);
  if (is_folder && !source.legacy && (!source.subset.empty() || describes_itself(source.path))) {
    return list_repository_folder(source, trained);
  }
  require_no_subset(source);
  return {list_plain_files(source, trained)};
}

}  // namespace pptrain
