#pragma once

#include <optional>
#include <vector>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// hf://datasets/OWNER/NAME[@REVISION][/PATH], as huggingface_hub writes it.
struct DatasetAddress {
  std::string id;
  std::string revision;  ///< a branch, a tag or a commit
  std::string path;      ///< a file, a folder or a glob; empty for the whole data set
};

/// None for a local path.
std::optional<DatasetAddress> parse_dataset_address(const std::string& text);

/// One commit of a data set on the Hub. It asks the network only for what the cache lacks.
class HubDataset {
 public:
  /// With `offline`, it refuses what the cache lacks, as it does under HF_HUB_OFFLINE.
  HubDataset(std::string id, const std::string& revision, bool offline = false);

  const std::string& commit() const { return commit_; }
  /// The names of all its files, sorted.
  const std::vector<std::string>& files() const { return files_; }
  /// Where they lie once they are downloaded.
  const fs::path& folder() const { return folder_; }
  fs::path download(const std::string& file) const;

 private:
  std::string id_;
  bool offline_;
  std::string commit_;
  fs::path folder_;
  std::vector<std::string> files_;
};

}  // namespace pptrain
