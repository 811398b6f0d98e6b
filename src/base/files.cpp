#include "pptrain/base/files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

[[noreturn]] void refuse_reading(const fs::path& path) {
  refuse("cannot read {}: {}. Check the path and its permissions", path.string(), std::strerror(errno));
}

[[noreturn]] void fail_writing(const fs::path& path) { pptrain::fail_writing(path, std::strerror(errno)); }

void sync_folder_of(const fs::path& path) { File(fs::absolute(path).parent_path(), File::Mode::read).sync(); }

int flags_of(File::Mode mode) {
  if (mode == File::Mode::read) return O_RDONLY;
  return O_WRONLY | O_CREAT | (mode == File::Mode::append ? O_APPEND : O_TRUNC);
}

}  // namespace

void fail_writing(const fs::path& path, std::string_view reason) {
  fail("cannot write {}: {}. Check the disk's free space and the folder's permissions", path.string(), reason);
}

TemporaryPath::~TemporaryPath() {
  std::error_code left_for_next_time;
  fs::remove_all(path_, left_for_next_time);
}

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags_of(mode) | O_CLOEXEC, 0666)) {
  if (descriptor_ >= 0) return;
  if (mode == Mode::read) refuse_reading(path_);
  fail_writing(path_);
}

File::~File() { close(descriptor_); }

int64_t File::size() const { return lseek(descriptor_, 0, SEEK_END); }

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  // Files are read in slices, in order. So the disk can fetch the next ones while the caller works on this.
  if (!bytes.empty())
    posix_fadvise(descriptor_, offset + std::ssize(bytes), 2 * std::ssize(bytes), POSIX_FADV_WILLNEED);
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data(), bytes.size(), offset));
    if (count < 0) refuse_reading(path_);
    if (count == 0) refuse("{} ends too early. Copy or download it again", path_.string());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) fail_writing(path_);
    bytes = bytes.subspan(count);
  }
}

// Only a hint: `sync` reports what goes wrong.
void File::start_sync() { sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

void File::sync() {
  // EINVAL: the file system has nothing to sync, as some answer for folders.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_writing(path_);
}

File::Lock File::try_lock() {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return Lock::taken;
  return errno == EWOULDBLOCK ? Lock::held_by_another : Lock::unsupported;
}

std::string read_file(const fs::path& path) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) refuse_reading(path);
  if (fs::is_directory(path)) refuse("{} is a folder. Name a file", path.string());
  std::ostringstream content;
  content << stream.rdbuf();
  return std::move(content).str();
}

void write_file(const fs::path& path, std::string_view content) {
  File file(path, File::Mode::replace);
  file.write(content);
  file.sync();
}

void write_files(const fs::path& folder, const FileTexts& texts) {
  for (const auto& [name, text] : texts) {
    make_folder((folder / name).parent_path());
    write_file(folder / name, text);
  }
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_writing(to);
  sync_folder_of(to);
}

fs::path set_aside(const fs::path& path, std::string_view ending) {
  fs::path aside = fmt::format("{}.{}", path.string(), ending);
  for (int count = 2; fs::exists(aside); ++count) aside = fmt::format("{}.{}-{}", path.string(), ending, count);
  rename_durably(path, aside);
  return aside;
}

void replace_file(const fs::path& path, std::string_view content, std::string_view suffix) {
  const TemporaryPath partial(fmt::format("{}.{}", path.string(), suffix));
  write_file(partial.get(), content);
  rename_durably(partial.get(), path);
}

void make_folder(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error)) sync_folder_of(path);
  if (error) fail_writing(path, error.message());
}

}  // namespace pptrain
