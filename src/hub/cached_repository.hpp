#pragma once

#include "hub_client.hpp"

namespace pptrain {

/// A repository's folder in huggingface_hub's cache. snapshots/COMMIT/FILE is a link to blobs/ETAG, and refs/main holds
/// a commit.
class CachedRepository {
 public:
  CachedRepository(const HubSettings& settings, const HubRepository& repository);

  const fs::path& folder() const { return folder_; }
  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  /// Empty if the cache does not know that branch or tag.
  std::string commit_of(const std::string& revision) const;
  /// A small file of the cache's own, which other processes may be writing too.
  void note(const fs::path& name, std::string_view content) const;
  void store(const Download& file, const fs::path& link) const;

 private:
  fs::path folder_;
};

}  // namespace pptrain
