#include "hub_names.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "data_files.hpp"
#include "splits.hpp"

namespace pptrain {
namespace {

bool is_special(const std::string& part) { return part.starts_with('.') || part.starts_with("__"); }

bool matches_glob(const fs::path& file, const fs::path& glob) {
  const FileNames parts(file.begin(), file.end());
  std::vector<bool> reached(parts.size() + 1);  // by how many of the file's parts are used up
  reached[0] = true;
  for (const std::string wanted : glob) {
    const bool any_depth = wanted == "**";
    std::vector<bool> next = any_depth ? reached : std::vector<bool>(reached.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      const bool fits =
          (!is_special(parts[i]) || is_special(wanted)) && fnmatch(wanted.c_str(), parts[i].c_str(), FNM_NOESCAPE) == 0;
      if (fits && (any_depth ? next[i] : reached[i])) next[i + 1] = true;
    }
    reached = std::move(next);
  }
  return reached.back();
}

std::vector<Split> splits_by_shards(const FileNames& files, const std::string& folder) {
  std::map<std::string, FileNames> shards;
  for (const std::string& file : files) {
    const fs::path path(file);
    const std::string split = split_of_shard(path.filename());
    if (path.parent_path() == folder + "data" && !split.empty()) shards[split].push_back(file);
  }
  std::vector<Split> splits;
  splits.reserve(shards.size());
  for (const auto& [name, members] : shards) splits.push_back({name, members});
  return splits;
}

/// `part_of` gives the part of a file's name that is searched.
template <class Part>
std::vector<Split> splits_by_words(const FileNames& files, const Part& part_of) {
  std::vector<Split> splits;
  for (const auto& [word, split] : split_words) {
    for (const std::string& file : files) {
      if (!has_word(part_of(file), word)) continue;
      if (splits.empty() || splits.back().name != split) splits.push_back({std::string(split), {}});
      splits.back().files.push_back(file);
    }
  }
  return splits;
}

}  // namespace

FileNames data_matching(const FileNames& files, const std::string& glob) {
  const fs::path normal = fs::path(glob).lexically_normal();
  FileNames found;
  std::ranges::copy_if(files, std::back_inserter(found), [&](const std::string& file) {
    return matches_glob(file, normal) && looks_like_data(file, false);
  });
  return found;
}

std::vector<Split> splits_by_name(const FileNames& files, const std::string& folder) {
  const FileNames data = data_matching(files, folder + "**");
  const auto folders_of = [&](const std::string& file) {
    return fs::path(file.substr(folder.size())).parent_path().string();
  };
  const auto name_of = [](const std::string& file) { return fs::path(file).stem().string(); };
  std::vector<Split> splits = splits_by_shards(data, folder);
  if (splits.empty()) splits = splits_by_words(data, folders_of);
  if (splits.empty()) splits = splits_by_words(data, name_of);
  if (splits.empty() && !data.empty()) splits.push_back({"train", data});
  return splits;
}

}  // namespace pptrain
