#pragma once

#include <optional>
#include <vector>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

/// The files that a data.path stands for, in the order of their names. There is at least one.
std::vector<fs::path> list_data_files(const fs::path& path);
std::optional<FileType> type_by_extension(const fs::path& path);
/// None if one of them is a pipe, or cannot be read.
std::optional<int64_t> total_size(const std::vector<fs::path>& files);

}  // namespace pptrain
