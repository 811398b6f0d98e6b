#pragma once

#include "data_files.hpp"

namespace pptrain {

struct HubAccess {
  std::string pinned{};  ///< OWNER/NAME@COMMIT, which holds for that data set unless its path names a commit
  bool offline = false;  ///< refuses what is not in the cache
};

struct SourceFiles : DataFiles {
  std::string commit{};  ///< OWNER/NAME@COMMIT for a data set from the Hub
  fs::path folder{};     ///< of that commit, in the cache
};

/// What a table's path, subset and split stand for, on this machine or on the Hub.
SourceFiles list_data_files(const DataSource& source, bool trained, const HubAccess& access = {});

}  // namespace pptrain
