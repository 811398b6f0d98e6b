#include "cached_repository.hpp"

#include <unistd.h>

#include <fstream>
#include <thread>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

/// Of the processes that share a cache, one downloads and the others wait for it. The lock only saves traffic.
void wait_for_turn(File& lock, const fs::path& blob) {
  int64_t seen = 0;
  wait_until([&] {
    if (lock.try_lock() != File::Lock::held_by_another) return true;
    const int64_t bytes = partial_bytes(blob);
    if (std::exchange(seen, bytes) != bytes) note_progress();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return false;
  });
}

}  // namespace

CachedRepository::CachedRepository(const HubSettings& settings, const HubRepository& repository)
    : folder_(settings.cache / ((repository.is_model() ? "models--" : "datasets--") +
                                std::string(repository.id).replace(repository.id.find('/'), 1, "--"))) {}

std::string CachedRepository::commit_of(const std::string& revision) const {
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_hash(commit) ? commit : "";
}

void CachedRepository::note(const fs::path& name, std::string_view content) const {
  make_folder((folder_ / name).parent_path());
  replace_file(folder_ / name, content, fmt::format("{}.{}", host_name(), getpid()));
}

void CachedRepository::store(const Download& file, const fs::path& link) const {
  const fs::path blob = folder_ / "blobs" / file.etag;
  const fs::path locks = folder_.parent_path() / ".locks" / folder_.filename();
  for (const fs::path& folder : {blob.parent_path(), link.parent_path(), locks}) make_folder(folder);
  File lock(locks / (file.etag + ".lock"), File::Mode::append);
  note_progress("waiting for another process's download of " + file.title);
  wait_for_turn(lock, blob);
  if (fs::exists(link)) return;

  download(file, blob);
  std::error_code no_links_on_this_disk;
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, no_links_on_this_disk);
  if (!fs::exists(link)) rename_durably(blob, link);
}

}  // namespace pptrain
