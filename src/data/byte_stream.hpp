#pragma once

#include "file_bytes.hpp"

namespace pptrain {

/// The content of a file or a pipe, seen through a window that grows at its end and is used up from its start.
class ByteStream {
 public:
  explicit ByteStream(fs::path path);

  /// Valid until the window grows.
  std::string_view window() const { return std::string_view(buffer_).substr(start_); }
  /// False at the end of the file.
  bool grow();
  void consume(size_t count);
  /// Consumes `prefix` if it comes next.
  bool skip(std::string_view prefix);

  const fs::path& path() const { return path_; }
  const FileBytes& file() const { return file_; }
  /// The line at the start of the window, from 1.
  int64_t line() const { return line_; }

 private:
  fs::path path_;
  FileBytes file_;
  std::string buffer_;
  size_t start_ = 0;
  int64_t line_ = 1;
};

}  // namespace pptrain
