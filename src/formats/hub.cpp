#include "hub.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "download.hpp"
#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/system.hpp"

namespace pptrain {
namespace {

fs::path hub_home() { return environment("HF_HOME").value_or(cache_home() + "/huggingface"); }

std::optional<std::string> first_word_in(const fs::path& file) {
  std::string word;
  return std::ifstream(file) >> word ? std::optional(word) : std::nullopt;
}

std::optional<std::string> hub_token() {
  auto token = environment("HF_TOKEN");
  if (!token) return first_word_in(hub_home() / "token");
  std::erase_if(*token, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return token;
}

bool offline() {
  const std::string value = environment("HF_HUB_OFFLINE").value_or("0");
  return std::ranges::any_of(std::array{"1", "true", "yes", "on"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

/// Hashes from the server become file names, so they must be nothing else.
bool is_hash(const std::string& text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdef-") == std::string::npos;
}

class HubModel final : public ModelFiles {
 public:
  HubModel(const std::string& id, const std::optional<std::string>& commit)
      : ModelFiles(id),
        cache_(environment("HF_HUB_CACHE").value_or(hub_home() / "hub")),
        folder_("models--" + std::string(id).replace(id.find('/'), 1, "--")),
        commit_(commit.value_or(first_word_in(cache_ / folder_ / "refs/main").value_or(""))) {
    endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
  }

  std::string revision() const override { return commit_; }

  std::optional<fs::path> find_local(const std::string& file) override {
    return !commit_.empty() && fs::exists(in_commit("snapshots", file)) ? std::optional(in_commit("snapshots", file))
                                                                        : std::nullopt;
  }

  std::optional<fs::path> find(const std::string& file) override {
    if (auto cached = find_local(file)) return cached;
    if (!commit_.empty() && fs::exists(in_commit(".no_exist", file))) return std::nullopt;
    if (!offline()) return fetch(file);
    // Other tools do not always note what a model lacks, so offline a small file that is absent counts as such.
    if (!commit_.empty() && !file.ends_with(".safetensors")) return std::nullopt;
    refuse("{} of {} is not in the cache {}, and HF_HUB_OFFLINE is set. Run `pptrain fetch` where there is internet",
           file, name(), cache_.string());
  }

 private:
  fs::path in_commit(const char* kind, const std::string& file) const {
    return cache_ / folder_ / kind / commit_ / file;
  }

  /// Follows redirects within the Hub, up to the answer that describes the file.
  HttpResponse describe(HttpRequest request) const {
    for (int hop = 0;; ++hop) {
      HttpResponse response = with_retries([&] { return http_head(request); });
      if (hop == 5 || response.redirect.empty() || response.headers.contains("x-linked-etag")) return response;
      if (!response.redirect.starts_with(endpoint_ + "/")) request.bearer_token.reset();
      request.url = response.redirect;
    }
  }

  void check(const HttpResponse& response) const {
    if (!response.failure.empty()) {
      refuse(
          "model.path: there is no folder {}, and the Hub cannot be reached: {}. Check the path, the network and "
          "HF_ENDPOINT; with a model that is already cached, set HF_HUB_OFFLINE=1",
          name(), response.failure);
    }
    if (response.status >= 400) {
      refuse(
          "model.path: there is no folder {}, and the Hub answers with HTTP status {}. Check the spelling. For a "
          "gated or private model, get access on its page and set HF_TOKEN (a token was {}sent)",
          name(), response.status, token_ ? "" : "not ");
    }
  }

  std::optional<fs::path> fetch(const std::string& file) {
    const HttpRequest request{
        fmt::format("{}/{}/resolve/{}/{}", endpoint_, name(), commit_.empty() ? "main" : commit_, url_escape(file)),
        token_};
    const HttpResponse response = describe(request);
    if (response.header("x-error-code") == "RevisionNotFound") {
      refuse("model.path: {} has no commit {}. Check the hash", name(), commit_);
    }
    if (response.status == 404 && !commit_.empty()) {
      std::error_code read_only_cache;  // the note only saves a request next time
      fs::create_directories(in_commit(".no_exist", file).parent_path(), read_only_cache);
      const std::ofstream note(in_commit(".no_exist", file));
      return std::nullopt;
    }
    if (response.header("x-error-code") == "EntryNotFound") return std::nullopt;
    check(response);

    const bool large = response.headers.contains("x-linked-etag");
    std::string etag = response.header(large ? "x-linked-etag" : "etag");
    std::erase_if(etag, [](char letter) { return letter == '"' || letter == 'W' || letter == '/'; });
    const std::string size = response.header(large ? "x-linked-size" : "content-length");
    const std::string commit = commit_.empty() ? response.header("x-repo-commit") : commit_;
    if (!is_hash(etag) || !is_hash(commit) || size.empty()) {
      refuse("the answer about {} of {} is not the Hub's. Check HF_ENDPOINT and any proxy", file, name());
    }
    // Only large files are named by their SHA-256.
    store_blob(etag, {request, file, std::stoll(size), etag.size() == 64 ? std::optional(etag) : std::nullopt});

    if (commit_.empty()) {
      make_folder(cache_ / folder_ / "refs");
      replace_file(cache_ / folder_ / "refs/main", commit, fmt::format("{}.{}", host_name(), getpid()));
    }
    commit_ = commit;
    const fs::path link = in_commit("snapshots", file);
    fs::create_directories(link.parent_path());
    std::error_code error;
    fs::create_symlink("../../blobs/" + etag, link, error);
    if (!fs::exists(link)) fail("cannot link {}: {}. Set HF_HOME to another disk", link.string(), error.message());
    return link;
  }

  /// Of the ranks that share a cache, one downloads and the others wait for it.
  void store_blob(const std::string& etag, const Download& file) const {
    const fs::path blob = cache_ / folder_ / "blobs" / etag;
    const fs::path locks = cache_ / ".locks" / folder_;
    fs::create_directories(blob.parent_path());
    fs::create_directories(locks);
    File lock(locks / (etag + ".lock"), File::Mode::append);
    note_progress("waiting for another process's download of " + file.title);
    for (uintmax_t seen = 0; lock.try_lock() == File::Lock::held_by_another;
         std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      std::error_code absent;
      const uintmax_t size = fs::file_size(blob.string() + ".incomplete", absent);
      if (std::exchange(seen, size) != size) note_progress();
    }
    if (!fs::exists(blob)) download(file, blob);
  }

  std::string endpoint_ = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  std::optional<std::string> token_ = hub_token();
  fs::path cache_;
  std::string folder_;
  std::string commit_;  ///< all files come from it; empty until the first answer
};

}  // namespace

bool is_hub_id(const std::string& text) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(static_cast<char>(letter)) != std::string::npos;
  };
  return std::ranges::count(text, '/') == 1 && std::ranges::all_of(text, allowed) && std::isalnum(text.front()) != 0 &&
         text.back() != '/' && text.find("..") == std::string::npos;
}

std::unique_ptr<ModelFiles> open_hub_model(const std::string& path) {
  const size_t at = path.find('@');
  if (at == std::string::npos) return std::make_unique<HubModel>(path, std::nullopt);
  const std::string commit = path.substr(at + 1);
  if (commit.size() != 40 || !is_hash(commit))
    refuse("model.path: after @ must stand a commit's full hash, of 40 digits");
  return std::make_unique<HubModel>(path.substr(0, at), commit);
}

}  // namespace pptrain
