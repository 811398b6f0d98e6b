#include "hub.hpp"

#include <algorithm>
#include <fstream>

#include "cached_repository.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/hub/hub_id.hpp"

namespace pptrain {
namespace {

/// In the cache, .no_exist/COMMIT/FILE notes that the model has no such file.
class HubModel final : public ModelFiles {
 public:
  HubModel(const std::string& id, const std::string& commit)
      : ModelFiles(id),
        repository_{HubRepository::Kind::model, id},
        commit_(commit.empty() ? cache_.commit_of("main") : commit) {}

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
  fs::path in_commit(const char* kind, const std::string& file) const {
    return cache_.folder() / kind / commit_ / file;
  }

  std::optional<fs::path> fetch(const std::string& file) {
    note_progress("asking the Hub for " + file);
    const HubAnswer answer = ask_hub(settings_, repository_, commit_, file);
    if (answer.kind == HubAnswer::Kind::absent && !commit_.empty()) note_absence(file);
    if (answer.kind != HubAnswer::Kind::found) return std::nullopt;

    const fs::path link = cache_.snapshot(answer.commit) / file;
    cache_.store(answer.download, link);
    if (commit_.empty()) cache_.note("refs/main", answer.commit);
    commit_ = answer.commit;
    return link;
  }

  void note_absence(const std::string& file) const {
    std::error_code read_only_cache;  // the note only saves a request next time
    fs::create_directories(in_commit(".no_exist", file).parent_path(), read_only_cache);
    const std::ofstream note(in_commit(".no_exist", file));
  }

  HubSettings settings_ = read_hub_settings();
  HubRepository repository_;
  CachedRepository cache_{settings_, repository_};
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

bool is_full_commit(const std::string& text) { return text.size() == 40 && is_hash(text); }

std::unique_ptr<ModelFiles> open_hub_model(const std::string& path) {
  const size_t at = path.find('@');
  if (at == std::string::npos) return std::make_unique<HubModel>(path, "");
  const std::string commit = path.substr(at + 1);
  if (!is_full_commit(commit)) refuse("model.path: after @ must stand a commit's full hash, of 40 digits");
  return std::make_unique<HubModel>(path.substr(0, at), commit);
}

}  // namespace pptrain
