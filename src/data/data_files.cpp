#include "data_files.hpp"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <memory>
#include <set>

#include <boost/algorithm/string/case_conv.hpp>

#include "file_bytes.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/text/unicode.hpp"
#include "splits.hpp"

namespace pptrain {
namespace {

/// What stands beside the data in a repository.
bool is_paperwork(const fs::path& file) {
  constexpr std::array names{"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json",
                             "dummy_data.zip"};
  const std::string name = boost::to_lower_copy(file.filename().string());
  return std::ranges::count(names, name) > 0 || name == "readme.txt" || name == "license.txt" ||
         name == "requirements.txt" || (name == "state.json" && fs::exists(file.parent_path() / "dataset_info.json"));
}

/// As `gzip -k` and `unzstd` leave one beside the other.
bool is_packed_copy(const fs::path& file, const std::vector<fs::path>& sorted) {
  const fs::path original = unpacked_name(file);
  if (original == file || !std::ranges::binary_search(sorted, original)) return false;
  FileBytes one(file);
  FileBytes other(original);
  for (std::string piece; (piece = one.next()) == other.next(); note_progress()) {
    if (piece.empty()) return true;
  }
  return false;
}

fs::path name_within(const fs::path& folder, const fs::path& file) {
  return file.lexically_normal().lexically_proximate(folder.lexically_normal());
}

std::vector<fs::path> in_split(std::vector<fs::path> files, const fs::path& folder, const DataSource& source,
                               SplitUse use) {
  std::vector<fs::path> names;
  std::ranges::transform(files, std::back_inserter(names),
                         [&](const fs::path& file) { return name_within(folder, file); });
  const std::vector<fs::path> chosen = files_of_split(names, source, use);
  const std::set<fs::path> wanted(chosen.begin(), chosen.end());
  std::erase_if(files, [&](const fs::path& file) { return !wanted.contains(name_within(folder, file)); });
  const std::vector<fs::path> all = files;
  std::erase_if(files, [&](const fs::path& file) { return is_packed_copy(file, all); });
  return files;
}

std::vector<fs::path> data_among(std::vector<fs::path> files, const DataSource& source, SplitUse use) {
  std::erase_if(files, [&](const fs::path& file) { return !looks_like_data(file, source.legacy); });
  if (files.empty()) {
    refuse("the folder {} has no .jsonl, .json, .csv, .tsv, .parquet, .arrow or .txt file. Name others with a glob",
           source.path.string());
  }
  if (!source.legacy) files = in_split(std::move(files), source.path, source, use);
  check_one_type(files, source.path);
  return files;
}

std::vector<fs::path> matches_of(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> owner(&found, globfree);
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

bool ends_like(const std::string& path, const std::string& pattern) {
  for (size_t slash = 0; (slash = path.find('/', slash)) != std::string::npos;) {
    if (fnmatch(pattern.c_str(), &path[++slash], FNM_PATHNAME) == 0) return true;
  }
  return false;
}

/// The C library has no **, which stands for any depth of folders.
std::vector<fs::path> data_by_glob(const std::string& pattern) {
  std::vector<fs::path> files;
  const size_t stars = pattern.find("**/");
  if (stars == std::string::npos) {
    files = matches_of(pattern);
    std::erase_if(files, [](const fs::path& file) { return fs::is_directory(file); });
  } else {
    for (const fs::path& folder : matches_of(stars == 0 ? "./" : pattern.substr(0, stars))) {
      if (!fs::is_directory(folder)) continue;
      std::ranges::copy_if(files_below(folder), std::back_inserter(files),
                           [&](const fs::path& file) { return ends_like(file, pattern.substr(stars + 3)); });
    }
  }
  if (files.empty()) refuse("no file matches {}. Check data.path, which starts at the working directory", pattern);
  return files;
}

}  // namespace

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink), end;
         entry != end; ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory()) {
        files.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& error) {
    refuse("cannot list {}: {}. Check its permissions and links", printable(folder.string()), error.code().message());
  }
  return files;
}

bool looks_like_data(const fs::path& file, bool legacy) {
  const bool compressed = unpacked_name(file) != file;
  if (unpacked_name(file).extension() == ".md") return false;
  if (legacy) return !compressed && type_by_extension(file).value_or(FileType::arrow) != FileType::arrow;
  constexpr std::array others{".feather", ".avro", ".orc", ".xlsx", ".xls", ".ods",  ".zip",       ".tar",
                              ".tgz",     ".7z",   ".rar", ".lz4",  ".br",  ".lzma", ".jsonlines", ".pq"};
  const std::string extension = boost::to_lower_copy(file.extension().string());
  return !is_paperwork(file) && (compressed || type_by_extension(file) || std::ranges::count(others, extension) > 0);
}

void check_one_type(const std::vector<fs::path>& files, const fs::path& folder) {
  const auto glob_for = [&](const fs::path& file) {
    const fs::path unpacked = unpacked_name(file);
    return (folder / "**/*").string() + unpacked.extension().string() + (unpacked == file ? "" : "*");
  };
  for (const fs::path& file : files) {
    if (type_by_extension(file) || unpacked_name(file) != file) continue;
    refuse(
        "the folder {} has {}, which looks like data that pptrain does not read. Convert or unpack it, or name the "
        "files to read with a glob",
        folder.string(), printable(file.filename().string()));
  }
  const auto type_of = [](const fs::path& file) { return type_by_extension(file).value_or(FileType::json); };
  const auto change = std::ranges::adjacent_find(files, std::not_equal_to(), type_of);
  if (change != files.end()) {
    refuse(R"(the folder {} has files of several types, such as {} and {}. Choose with a glob, as in "{}")",
           folder.string(), printable(change[0].filename().string()), printable(change[1].filename().string()),
           glob_for(*change));
  }
}

std::optional<FileType> type_by_extension(const fs::path& path) {
  static const std::map<std::string, FileType> types{
      {".jsonl", FileType::json}, {".json", FileType::json}, {".ndjson", FileType::json},
      {".csv", FileType::csv},    {".tsv", FileType::csv},   {".parquet", FileType::parquet},
      {".txt", FileType::text},   {".md", FileType::text},   {".arrow", FileType::arrow}};
  const std::string extension = boost::to_lower_copy(unpacked_name(path).extension().string());
  return types.contains(extension) ? std::optional(types.at(extension)) : std::nullopt;
}

std::optional<int64_t> total_size(const std::vector<fs::path>& files) {
  int64_t total = 0;
  for (const fs::path& file : files) {
    std::error_code error;
    total += static_cast<int64_t>(fs::file_size(file, error));
    if (error) return std::nullopt;
  }
  return total;
}

DataFiles list_plain_files(const DataSource& source, bool trained) {
  const std::string path = source.path;
  std::error_code told_when_opened;
  const fs::file_status status = fs::status(path, told_when_opened);
  const size_t wildcard = fs::exists(status) ? std::string::npos : path.find_first_of("*?[");
  const bool is_folder = fs::is_directory(status);
  if (wildcard == std::string::npos && !is_folder) {
    if (!source.split.empty()) files_of_split({source.path.filename()}, source, SplitUse::as_matched);
    return {{source.path}, {}};
  }
  const fs::path folder = is_folder ? source.path : fs::path(path.substr(0, wildcard)).parent_path();
  std::vector<fs::path> all = is_folder ? files_below(folder) : data_by_glob(path);
  std::ranges::sort(all);
  DataFiles files{all, {}};
  if (is_folder) {
    files.read = data_among(all, source, trained ? SplitUse::training : SplitUse::evaluation);
  } else if (!source.legacy) {
    files.read = in_split(all, folder, source, SplitUse::as_matched);
  }
  for (const fs::path& file : all) {
    if (!std::ranges::binary_search(files.read, file)) files.left_out.push_back(name_within(folder, file));
  }
  return files;
}

}  // namespace pptrain
