#pragma once

#include <optional>
#include <vector>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

inline constexpr std::string_view arrow_remedy =
    "is in Arrow's format, as save_to_disk writes it, which pptrain does not read. Write the data set with to_parquet "
    "or to_json";

struct DataFiles {
  std::vector<fs::path> read;      ///< in the order of their names; at least one
  std::vector<fs::path> left_out;  ///< from its folder or its glob, by their names in it
};

/// What a table's path and split stand for.
DataFiles list_data_files(const DataSource& source, bool trained);
/// The type of a compressed file is that of its content.
std::optional<FileType> type_by_extension(const fs::path& path);
/// None if one of them is a pipe, or cannot be read.
std::optional<int64_t> total_size(const std::vector<fs::path>& files);

}  // namespace pptrain
