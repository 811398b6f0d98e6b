#pragma once

#include <memory>
#include <optional>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// A folder of tokenized sets, each named by a digest of all that it was made from.
class TokenCache {
 public:
  /// Where the default folder cannot be written, nothing is kept.
  explicit TokenCache(const std::optional<fs::path>& chosen_folder);
  /// One that keeps nothing, for data that is quick to tokenize or can be read only once.
  static TokenCache scratch() { return {}; }
  TokenCache(const TokenCache&) = delete;
  TokenCache& operator=(const TokenCache&) = delete;
  ~TokenCache();

  bool keeps() const { return keeps_; }
  std::shared_ptr<const File> find(const std::string& key) const;
  /// An empty file to write to. It goes with this object, unless it is published; whoever has it open can still read.
  const fs::path& start_draft();
  void publish_draft(const std::string& key);

 private:
  TokenCache() = default;
  void remove_unused() const;

  fs::path folder_;
  bool keeps_ = false;
  fs::path draft_;
};

}  // namespace pptrain
