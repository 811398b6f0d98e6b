#pragma once

#include "http.hpp"
#include "pptrain/core/files.hpp"

namespace pptrain {

struct Download {
  HttpRequest request;
  std::string title;
  int64_t size = 0;
  std::optional<std::string> sha256;
};

/// Continues from `destination`.incomplete, retries while that gets further, and verifies before it renames.
void download(const Download& file, const fs::path& destination);

/// Asks again after a broken connection or a busy server, a few times and with growing pauses.
HttpResponse with_retries(const std::function<HttpResponse()>& ask);

}  // namespace pptrain
