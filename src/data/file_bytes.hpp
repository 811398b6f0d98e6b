#pragma once

#include <memory>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// The name without its .gz, .zst, .xz or .bz2.
fs::path unpacked_name(const fs::path& path);

/// The content of a file or a pipe, which may be compressed with gzip, zstd, xz or bzip2.
class FileBytes {
 public:
  explicit FileBytes(const fs::path& path);
  FileBytes(FileBytes&&) noexcept;
  ~FileBytes();

  /// 64 KiB, or less at the end. Refuses a compressed file that is cut or damaged.
  std::string next();
  bool is_compressed() const;
  /// In the file as it is stored.
  int64_t position() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pptrain
