#pragma once

#include "http.hpp"
#include "pptrain/base/files.hpp"

namespace pptrain {

struct Download {
  HttpRequest request;
  std::string title;
  std::optional<int64_t> size;
  std::string etag;  ///< a large file's SHA-256, or a small one's SHA-1
};

/// Returns once `destination` has the right size and hash. It continues what an earlier download left, and retries
/// while that gets further. Several processes may run it for one destination at once.
void download(const Download& file, const fs::path& destination);

/// How much all unfinished downloads of `destination` hold.
int64_t partial_bytes(const fs::path& destination);

}  // namespace pptrain
