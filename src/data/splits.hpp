#pragma once

#include <vector>

#include "pptrain/config/data_source.hpp"

namespace pptrain {

/// Which splits are taken where data.split names none.
enum class SplitUse : uint8_t {
  training,
  evaluation,
  as_matched  ///< a glob, which must not mix the training split with others
};

/// The files of the wanted split, by the names that the Hub's data sets give them. `files` are relative to the folder.
std::vector<fs::path> files_of_split(const std::vector<fs::path>& files, const DataSource& source, SplitUse use);

}  // namespace pptrain
