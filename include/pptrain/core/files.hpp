#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace pptrain {

namespace fs = std::filesystem;

/// An open file. Every failure throws a message with its path.
class File {
 public:
  enum class Mode : uint8_t { read, replace, append };

  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Returns once the content is on the disk.
  void sync();
  /// False if another process holds the lock. It ends with this object, or with the process.
  bool try_lock();

 private:
  fs::path path_;
  int descriptor_;
};

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view content);
/// Renames so that the new name survives a power cut.
void rename_durably(const fs::path& from, const fs::path& to);

}  // namespace pptrain
