// Loaded with LD_PRELOAD, it makes the disk under DISK_FOLDER misbehave at each write, sync and rename:
//
//   DISK_FAULT=full|kill, DISK_FAULT_AT=N   the Nth operation, from 1, fails or kills the process
//   DISK_SYNC_MS=N                          each sync takes this much longer
//   DISK_GATE=FILE                          writes to checkpoints wait for as long as FILE exists
//   DISK_LOCKS=none                         flock is not supported, as on some cluster file systems

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <string>

namespace {

std::string setting(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

std::string path_of(int descriptor) {
  std::error_code no_file;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), no_file);
}

bool is_watched(const std::string& path) {
  return !setting("DISK_FOLDER").empty() && path.starts_with(setting("DISK_FOLDER")) && !path.ends_with(".claim");
}

bool fails(const char* operation, const std::string& path) {
  static std::atomic<int> count;
  if (!is_watched(path)) return false;
  while (path.ends_with("checkpoint.partial") && access(setting("DISK_GATE").c_str(), F_OK) == 0) usleep(1000);
  if (++count != std::atoi(setting("DISK_FAULT_AT").c_str())) return false;
  dprintf(STDERR_FILENO, "injected at %s %s\n", operation, path.c_str());
  if (setting("DISK_FAULT") == "kill") raise(SIGKILL);
  errno = ENOSPC;
  return true;
}

}  // namespace

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t write(int descriptor, const void* bytes, size_t count) {
  return fails("write", path_of(descriptor)) ? -1 : REAL(write)(descriptor, bytes, count);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  return fails("write", path_of(descriptor)) ? -1 : REAL(pwrite)(descriptor, bytes, count, offset);
}

ssize_t pwrite64(int descriptor, const void* bytes, size_t count, off_t offset) {
  return pwrite(descriptor, bytes, count, offset);
}

// Tests never cut the power, so they need not wait for the real disk.
int fsync(int descriptor) {
  if (is_watched(path_of(descriptor))) usleep(1000 * std::atoi(setting("DISK_SYNC_MS").c_str()));
  return fails("sync", path_of(descriptor)) ? -1 : 0;
}

int rename(const char* from, const char* to) noexcept { return fails("rename", to) ? -1 : REAL(rename)(from, to); }

int flock(int descriptor, int operation) noexcept {
  if (setting("DISK_LOCKS") != "none") return REAL(flock)(descriptor, operation);
  errno = ENOSYS;
  return -1;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
