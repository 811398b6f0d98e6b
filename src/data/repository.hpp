#pragma once

// Data sets that say which files make up each split: repositories of the Hub, and what save_to_disk writes.

#include <functional>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

using FileNames = std::vector<std::string>;

struct Repository {
  FileNames files;  ///< sorted, and relative to its top
  /// Where a file can be read, after a download if need be.
  std::function<fs::path(const std::string&)> open;
};

struct Split {
  std::string name;
  FileNames files;
};

/// Whether a local folder has a data set card, or comes from save_to_disk.
bool describes_itself(const fs::path& folder);
/// The splits of `source.subset`, as the `datasets` library finds them. There is at least one.
std::vector<Split> splits_of(const Repository& repository, const DataSource& source);

}  // namespace pptrain
