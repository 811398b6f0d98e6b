#include "token_cache.hpp"

#include <unistd.h>

#include <cstring>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

constexpr std::string_view entry_prefix = "pptrain-tokens-";
constexpr std::string_view draft_prefix = "pptrain-draft-";

fs::path default_cache_folder() {
  return fs::path(environment("PPTRAIN_CACHE").value_or(cache_home() + "/pptrain")) / "tokens";
}

}  // namespace

TokenCache::TokenCache(const std::optional<fs::path>& chosen_folder)
    : folder_(chosen_folder.value_or(default_cache_folder())) {
  std::error_code told_by_access;
  fs::create_directories(folder_, told_by_access);
  keeps_ = access((folder_ / "").c_str(), W_OK) == 0;
  if (keeps_) return;
  if (chosen_folder) refuse("data.cache_dir: cannot write in {}. Choose another folder", folder_.string());
  log("Cannot write in {}, so the data is tokenized on every start. Set data.cache_dir", folder_.string());
}

TokenCache::~TokenCache() {
  if (!draft_.empty()) unlink(draft_.c_str());
}

std::shared_ptr<const File> TokenCache::find(const std::string& key) const {
  const fs::path path = folder_ / (std::string(entry_prefix) + key);
  if (access(path.c_str(), R_OK) != 0) return nullptr;
  std::error_code not_ours;
  fs::last_write_time(path, fs::file_time_type::clock::now(), not_ours);
  return std::make_shared<const File>(path, File::Mode::read);
}

const fs::path& TokenCache::start_draft() {
  if (keeps_) remove_unused();
  const fs::path folder = keeps_ ? folder_ : fs::path(environment("TMPDIR").value_or("/tmp"));
  std::string name = folder / (std::string(draft_prefix) + "XXXXXX");
  const int descriptor = mkstemp(name.data());
  if (descriptor < 0) {
    refuse("cannot write the tokenized data in {}: {}. Set {} to another folder", folder.string(), std::strerror(errno),
           keeps_ ? "data.cache_dir" : "TMPDIR");
  }
  close(descriptor);
  return draft_ = name;
}

void TokenCache::publish_draft(const std::string& key) {
  std::error_code owned_by_another;  // then the draft serves this job alone
  fs::rename(draft_, folder_ / (std::string(entry_prefix) + key), owned_by_another);
  if (!owned_by_another) draft_.clear();
}

// A draft that nobody has written to for a day was left by a job that was killed.
void TokenCache::remove_unused() const {
  std::error_code gone_or_not_ours;
  for (const auto& entry : fs::directory_iterator(folder_, gone_or_not_ours)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(entry_prefix) && !name.starts_with(draft_prefix)) continue;
    const auto used = entry.last_write_time(gone_or_not_ours);
    const std::chrono::days kept(name.starts_with(draft_prefix) ? 1 : 30);
    if (!gone_or_not_ours && used < fs::file_time_type::clock::now() - kept) fs::remove(entry, gone_or_not_ours);
  }
}

}  // namespace pptrain
