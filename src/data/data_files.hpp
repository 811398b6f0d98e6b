#pragma once

#include <optional>
#include <vector>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

struct DataFiles {
  std::vector<fs::path> read;      ///< at least one
  std::vector<fs::path> left_out;  ///< from its folder or its glob, by their names in it
};

/// What a table's path and split stand for, if that is a file, a glob or a folder that does not describe itself.
DataFiles list_plain_files(const DataSource& source, bool trained);
/// Without hidden files and folders, such as .git and the ._ files of macOS.
std::vector<fs::path> files_below(const fs::path& folder);
/// Markdown in a folder is more often its README than its data. Formats that pptrain cannot read count, so that they
/// are refused.
bool looks_like_data(const fs::path& file, bool legacy);
void check_one_type(const std::vector<fs::path>& files, const fs::path& folder);
/// The type of a compressed file is that of its content.
std::optional<FileType> type_by_extension(const fs::path& path);
/// None if one of them is a pipe, or cannot be read.
std::optional<int64_t> total_size(const std::vector<fs::path>& files);

}  // namespace pptrain
