#include "staged_output.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <vector>

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

[[noreturn]] void refuse_busy(const fs::path& target, const std::string& flag) {
  refuse("{}: another pptrain is writing {}. Wait for it, or choose another name", flag, target.string());
}

/// Other hosts' folders stay, since a lock may not reach them.
fs::path name_new_folder(const fs::path& target, const std::string& flag) {
  const std::string prefix = fmt::format("{}.pptrain-{}.", target.filename().string(), host_name());
  make_folder(target.parent_path());
  for (const fs::path& other : std::vector<fs::path>(fs::directory_iterator(target.parent_path()), {})) {
    if (!other.stem().string().starts_with(prefix) || other.extension() != ".partial") continue;
    File lock(other, File::Mode::read);
    const File::Lock state = lock.try_lock();
    if (state == File::Lock::taken) fs::remove_all(other);
    if (state == File::Lock::held_by_another) refuse_busy(target, flag);
  }
  return target.parent_path() / fmt::format("{}{:08x}.partial", prefix, std::random_device()());
}

const fs::path& made(const fs::path& folder) {
  make_folder(folder);
  return folder;
}

}  // namespace

fs::path new_folder(const fs::path& given, std::string_view flag) {
  fs::path folder = (fs::weakly_canonical(fs::absolute(given)) / "").parent_path();
  if (fs::exists(folder) && !fs::is_empty(folder))
    refuse("{}: {} is not empty. Name a new folder", flag, given.string());
  return folder;
}

StagedOutput::StagedOutput(fs::path target, std::string flag)
    : target_(std::move(target)),
      flag_(std::move(flag)),
      folder_(name_new_folder(target_, flag_)),
      lock_(made(folder_.get()), File::Mode::read) {
  if (lock_.try_lock() == File::Lock::held_by_another) refuse_busy(target_, flag_);
}

void StagedOutput::publish() const {
  File(path(), File::Mode::read).sync();
  // A rename never replaces a folder that has content, but it would replace a file. So that name is reserved first.
  const bool is_folder = fs::is_directory(path());
  const int reserved = is_folder ? -1 : open(target_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
  if (reserved >= 0) close(reserved);
  if ((is_folder || reserved >= 0) && std::rename(path().c_str(), target_.c_str()) == 0)
    return File(target_.parent_path(), File::Mode::read).sync();
  const int error = errno;
  if (reserved >= 0) fs::remove(target_);
  if (error != EEXIST && error != ENOTEMPTY) fail_writing(target_, std::strerror(error));
  refuse("{}: something else has written {} meanwhile, and it stays. Choose another name", flag_, target_.string());
}

}  // namespace pptrain
