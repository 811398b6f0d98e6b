#pragma once

#include "pptrain/config/config.hpp"
#include "pptrain/data/examples.hpp"
#include "pptrain/formats/model_files.hpp"

namespace pptrain {

struct FileReport {
  fs::path path;
  int64_t records = 0;
  int64_t cut = 0;              ///< at train.max_length
  int64_t without_targets = 0;  ///< and so left out
  int64_t targets = 0;          ///< before cutting
  int64_t lost_targets = 0;
};

/// Every example of a job, in file order. Each has at least one target.
struct Dataset {
  Examples train;
  Examples eval;
  std::vector<FileReport> files;
  /// By table, as in "data.0": what a resumed run must find unchanged. Checkpoints store it, so the same examples must
  /// give the same text in every later version.
  std::map<std::string, std::string> identity;

  std::string summary() const;
};

Dataset load_dataset(const Config& config, ModelFiles& model, int vocabulary);

}  // namespace pptrain
