#include "data_files.hpp"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <memory>

#include <boost/algorithm/string/case_conv.hpp>
#include "pptrain/core/error.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

/// Without hidden files and folders, such as .git and the ._ files of macOS.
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

/// Markdown in a folder is more often its README than its data.
std::vector<fs::path> data_in_folder(const fs::path& folder) {
  std::vector<fs::path> files = files_below(folder);
  std::erase_if(files, [](const fs::path& file) { return !type_by_extension(file) || file.extension() == ".md"; });
  if (files.empty()) {
    refuse("the folder {} has no .jsonl, .json, .csv, .tsv, .parquet or .txt file. Name others with a glob",
           folder.string());
  }
  const auto change = std::ranges::adjacent_find(files, std::not_equal_to(), type_by_extension);
  if (change != files.end()) {
    refuse(R"(the folder {} has files of several types, such as {} and {}. Choose with a glob, as in "{}")",
           folder.string(), printable(change[0].filename().string()), printable(change[1].filename().string()),
           (folder / "**/*").string() + change->extension().string());
  }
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

std::optional<FileType> type_by_extension(const fs::path& path) {
  static const std::map<std::string, FileType> types{{".jsonl", FileType::json},  {".json", FileType::json},
                                                     {".ndjson", FileType::json}, {".csv", FileType::csv},
                                                     {".tsv", FileType::csv},     {".parquet", FileType::parquet},
                                                     {".txt", FileType::text},    {".md", FileType::text}};
  const std::string extension = boost::to_lower_copy(path.extension().string());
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

std::vector<fs::path> list_data_files(const fs::path& path) {
  std::error_code told_when_opened;
  const fs::file_status status = fs::status(path, told_when_opened);
  const bool is_glob = !fs::exists(status) && path.string().find_first_of("*?[") != std::string::npos;
  if (!is_glob && !fs::is_directory(status)) return {path};
  std::vector<fs::path> files = is_glob ? data_by_glob(path) : data_in_folder(path);
  std::ranges::sort(files);
  return files;
}

}  // namespace pptrain
