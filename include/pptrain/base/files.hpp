#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace pptrain {

namespace fs = std::filesystem;

/// An open file. Every failure throws a message with its path.
class File {
 public:
  enum class Mode : uint8_t { read, replace, append };
  enum class Lock : uint8_t { taken, held_by_another, unsupported };

  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Sets the disk to work on what is written so far, so that `sync` has little left to wait for.
  void start_sync();
  /// Returns once the content is on the disk.
  void sync();
  /// The lock ends with this object, or with the process.
  Lock try_lock();

 private:
  fs::path path_;
  int descriptor_;
};

/// Beside `path`, a name that no user would choose.
inline fs::path partial_name_of(const fs::path& path) { return path.string() + ".pptrain.partial"; }

/// A name for a file or folder in the making. What has it, at the start and at the end, is removed.
class TemporaryPath {
 public:
  explicit TemporaryPath(fs::path path) : path_(std::move(path)) { fs::remove_all(path_); }
  TemporaryPath(const TemporaryPath&) = delete;
  TemporaryPath& operator=(const TemporaryPath&) = delete;
  ~TemporaryPath();

  const fs::path& get() const { return path_; }

 private:
  fs::path path_;
};

[[noreturn]] void fail_writing(const fs::path& path, std::string_view reason);
std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view content);
/// Readers see the old content or the new, never a part. Writers that may run at once need different `suffix`es.
void replace_file(const fs::path& path, std::string_view content, std::string_view suffix = "pptrain.partial");
/// Contents by a file's name, which may start with a folder.
using FileTexts = std::map<std::string, std::string>;
void write_files(const fs::path& folder, const FileTexts& texts);
/// Its name survives a power cut.
void make_folder(const fs::path& path);
/// Renames so that the new name survives a power cut.
void rename_durably(const fs::path& from, const fs::path& to);
/// Gives a file or folder the first free name of NAME.ending, NAME.ending-2 and so on, and returns that.
fs::path set_aside(const fs::path& path, std::string_view ending);

}  // namespace pptrain
