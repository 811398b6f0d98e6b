#pragma once

// How the `datasets` library finds files and splits by their names.

#include "repository.hpp"

namespace pptrain {

/// The data files that match a glob, in which ** stands for any depth of folders. Hidden files and folders, and those
/// like __pycache__, match only if the glob spells them out.
FileNames data_matching(const FileNames& files, const std::string& glob);
/// Of the files below `folder`, which is empty or ends in a slash. None if there is no data.
std::vector<Split> splits_by_name(const FileNames& files, const std::string& folder);

}  // namespace pptrain
