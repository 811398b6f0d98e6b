#include "hub.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "hub_client.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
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

/// A model's folder in the cache. snapshots/COMMIT/FILE is a link to blobs/ETAG, .no_exist/COMMIT/FILE notes that there
/// is no such file, and refs/main holds the commit.
class HubModel final : public ModelFiles {
 public:
  HubModel(const std::string& id, const std::string& commit)
      : ModelFiles(id),
        folder_(settings_.cache / ("models--" + std::string(id).replace(id.find('/'), 1, "--"))),
        commit_(commit) {
    if (commit_.empty()) std::ifstream(folder_ / "refs/main") >> commit_;
    if (!is_hash(commit_)) commit_.clear();
  }

  std::string revision() const override { return commit_; }

  std::optional<fs::path> find_local(const std::string& file) override {
    const fs::path path = in_commit("snapshots", file);
    return !commit_.empty() && fs::exists(path) ? std::optional(path) : std::nullopt;
  }

  std::optional<fs::path> find(const std::string& file) override {
    if (auto cached = find_local(file)) return cached;
    if (!commit_.empty() && fs::exists(in_commit(".no_exist", file))) return std::nullopt;
    if (!settings_.offline) return fetch(file);
    // Other tools do not always note what a model lacks, so offline a small file that is absent counts as such. A link
    // without its blob shows that the model has the file.
    if (!commit_.empty() && !file.ends_with(".safetensors") && !fs::is_symlink(in_commit("snapshots", file)))
      return std::nullopt;
    refuse("{} of {} is not in the cache {}, and HF_HUB_OFFLINE is set. Run `pptrain fetch` where there is internet",
           file, name(), settings_.cache.string());
  }

 private:
  fs::path in_commit(const char* kind, const std::string& file) const { return folder_ / kind / commit_ / file; }

  std::optional<fs::path> fetch(const std::string& file) {
    note_progress("asking the Hub for " + file);
    const HubAnswer answer = ask_hub(settings_, name(), commit_, file);
    if (answer.kind == HubAnswer::Kind::absent && !commit_.empty()) note_absence(file);
    if (answer.kind != HubAnswer::Kind::found) return std::nullopt;

    const fs::path link = folder_ / "snapshots" / answer.commit / file;
    store(answer.download, link);
    if (commit_.empty()) {
      make_folder(folder_ / "refs");
      replace_file(folder_ / "refs/main", answer.commit, fmt::format("{}.{}", host_name(), getpid()));
    }
    commit_ = answer.commit;
    return link;
  }

  void note_absence(const std::string& file) const {
    std::error_code read_only_cache;  // the note only saves a request next time
    fs::create_directories(in_commit(".no_exist", file).parent_path(), read_only_cache);
    const std::ofstream note(in_commit(".no_exist", file));
  }

  void store(const Download& file, const fs::path& link) const {
    const fs::path blob = folder_ / "blobs" / file.etag;
    const fs::path locks = settings_.cache / ".locks" / folder_.filename();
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

  HubSettings settings_ = read_hub_settings();
  fs::path folder_;
  std::string commit_;  ///< all files come from it; empty until the first answer
};

}  // namespace

bool is_hub_id(const std::string& text) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(static_cast<char>(letter)) != std::string::npos;
  };
  return std::ranges::count(text, '/') == 1 && std::ranges::all_of(text, allowed) && std::isalnum(text.front()) != 0 &&
         text.back() != '/' && text.find("..") == std::string::npos && text.find("--") == std::string::npos;
}

std::unique_ptr<ModelFiles> open_hub_model(const std::string& path) {
  const size_t at = path.find('@');
  if (at == std::string::npos) return std::make_unique<HubModel>(path, "");
  const std::string commit = path.substr(at + 1);
  if (commit.size() != 40 || !is_hash(commit))
    refuse("model.path: after @ must stand a commit's full hash, of 40 digits");
  return std::make_unique<HubModel>(path.substr(0, at), commit);
}

}  // namespace pptrain
