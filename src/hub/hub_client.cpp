#include "hub_client.hpp"

#include <charconv>
#include <regex>

#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"
#include "retries.hpp"

namespace pptrain {
namespace {

constexpr int most_redirects = 10;
constexpr int most_pages = 1000;  // of 1000 files each
constexpr size_t largest_page = 64 * mebibyte;

HttpRequest request_for(const HubSettings& settings, const HubRepository& repository, const std::string& commit,
                        const std::string& file) {
  std::string url = fmt::format("{}/{}{}/resolve/{}", settings.endpoint, repository.is_model() ? "" : "datasets/",
                                repository.id, commit.empty() ? "main" : commit);
  for (const fs::path& part : fs::path(file)) url += "/" + url_escape(part);
  return {url, settings.token};
}

/// Follows redirects until the file's size is known. A large file's redirect to the storage host has it; a small file's
/// to /api/resolve-cache and a renamed model's have not. What the Hub said on the way is kept, since a storage host's
/// ETag is no hash of the content.
HttpResponse describe(HttpRequest request) {
  std::map<std::string, std::string> from_hub;
  for (int hop = 0;; ++hop) {
    HttpResponse response = with_retries([&] { return http_head(request); });
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (response.headers.contains(name)) from_hub.emplace(name, response.header(name));
    }
    if (response.redirect.empty() || from_hub.size() == 3 || hop == most_redirects) {
      if (!response.redirect.empty()) response.headers.clear();  // they describe the redirect's own text
      for (const auto& [name, value] : from_hub) response.headers[name] = value;
      return response;
    }
    if (origin_of(response.redirect) != origin_of(request.url)) request.bearer_token.reset();
    request.url = response.redirect;
  }
}

void throw_if_failed(const HttpResponse& response, const HubSettings& settings, const HubRepository& repository,
                     const std::string& revision) {
  const std::string& id = repository.id;
  const bool is_model = repository.is_model();
  const char* key = is_model ? "model.path" : "data.path";
  const char* noun = is_model ? "model" : "data set";
  // A model's id may as well be a mistyped folder.
  const std::string subject = is_model ? "there is no folder " + id : id + " is not in the cache";
  if (!response.failure.empty()) {
    refuse(
        "{}: {}, and the Hub cannot be reached: {}. Check the path, the network and HF_ENDPOINT; with a {} that is "
        "already cached, set HF_HUB_OFFLINE=1",
        key, subject, response.failure, noun);
  }
  if (response.status < 400) return;
  if (const auto trouble = server_trouble(response)) fail("cannot download {}: {}", id, *trouble);

  const std::string code = response.header("x-error-code");
  const std::string message = response.header("x-error-message");
  const std::string set_token = fmt::format("set HF_TOKEN (a token was {}sent)", settings.token ? "" : "not ");
  if (code == "RevisionNotFound" && !revision.empty()) {
    refuse("{}: {} has no commit {}. Check what stands after @. If you gave none, delete the {} from {}", key, id,
           revision, noun, settings.cache.string());
  }
  if (code == "GatedRepo") {
    refuse("{}: {} is gated. Ask for access on its page on the Hub, and with the same account {}", key, id, set_token);
  }
  if (message.starts_with("Invalid credentials")) {
    refuse("{}: the Hub rejects your token for {}. Set HF_TOKEN to a valid one, or run `hf auth login`", key, id);
  }
  if (message == "Access to this resource is disabled.") {
    refuse("{}: the Hub has disabled {}. Choose another {}", key, id, noun);
  }
  if (response.status == 403) {
    refuse(
        "{}: the Hub forbids access to {} (HTTP status 403). Check any proxy, and {} to a token that may read the {}",
        key, id, set_token, noun);
  }
  refuse("{0}: {1}, and the Hub shows no such {2} (HTTP status {3}). Check the spelling. For a private {2}, {4}", key,
         subject, noun, response.status, set_token);
}

[[noreturn]] void refuse_foreign_answer(const std::string& subject, const HubRepository& repository) {
  refuse("the answer about {} of {} is not the Hub's. Check HF_ENDPOINT and any proxy", subject, repository.id);
}

struct ApiPage {
  Json content;
  std::string next_url;
};

ApiPage ask_api(const HubSettings& settings, const HubRepository& dataset, const std::string& revision,
                const std::string& url) {
  const HttpRequest request{url, origin_of(url) == origin_of(settings.endpoint) ? settings.token : std::nullopt};
  std::string body;
  const HttpResponse response = with_retries([&] {
    body.clear();
    return http_get(request, 0, [&](std::string_view bytes) {
      if (body.append(bytes).size() > largest_page) refuse_foreign_answer("the files", dataset);
    });
  });
  throw_if_failed(response, settings, dataset, revision);
  static const std::regex next(R"(<([^<>]{1,4000})>;\s*rel="?next)");
  const std::string links = response.header("link");
  std::smatch found;
  try {
    return {parse_json(body), std::regex_search(links, found, next) ? found.str(1) : ""};
  } catch (const Json::exception&) {
    refuse_foreign_answer("the files", dataset);
  }
}

std::string linked_or_own(const HttpResponse& response, const char* linked, const char* own) {
  return response.header(response.headers.contains(linked) ? linked : own);
}

std::optional<int64_t> size_in(const HttpResponse& response) {
  const std::string text = linked_or_own(response, "x-linked-size", "content-length");
  int64_t size = -1;
  std::from_chars(text.data(), text.data() + text.size(), size);
  return size >= 0 ? std::optional(size) : std::nullopt;
}

}  // namespace

bool is_hash(const std::string& text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdef-") == std::string::npos;
}

HubAnswer ask_hub(const HubSettings& settings, const HubRepository& repository, const std::string& commit,
                  const std::string& file) {
  HttpResponse response = describe(request_for(settings, repository, commit, file));
  if (response.header("x-error-code") == "EntryNotFound") return {HubAnswer::Kind::absent};
  if (repository.is_model() && response.status == 404 && response.header("x-error-code").empty() &&
      file != "config.json") {
    throw_if_failed(describe(request_for(settings, repository, commit, "config.json")), settings, repository, commit);
    return {HubAnswer::Kind::absent_at_mirror};
  }
  throw_if_failed(response, settings, repository, commit);

  std::string etag = linked_or_own(response, "x-linked-etag", "etag");
  std::erase_if(etag, [](char letter) { return letter == '"' || letter == 'W' || letter == '/'; });
  const std::string found_in = commit.empty() ? response.header("x-repo-commit") : commit;
  if (!is_hash(etag) || !is_hash(found_in)) refuse_foreign_answer(file, repository);
  // By its commit, since main can move before the download.
  return {HubAnswer::Kind::found,
          found_in,
          {request_for(settings, repository, found_in, file), file, size_in(response), etag}};
}

std::string ask_commit(const HubSettings& settings, const HubRepository& dataset, const std::string& revision) {
  const std::string url =
      fmt::format("{}/api/datasets/{}/revision/{}?expand=sha", settings.endpoint, dataset.id, url_escape(revision));
  const Json commit = field(ask_api(settings, dataset, revision, url).content, "sha");
  if (!commit.is_string() || !is_hash(commit)) refuse_foreign_answer("the commit", dataset);
  return commit;
}

Json ask_tree(const HubSettings& settings, const HubRepository& dataset, const std::string& commit) {
  Json entries = Json::array();
  std::string url = fmt::format("{}/api/datasets/{}/tree/{}?recursive=true", settings.endpoint, dataset.id, commit);
  for (int pages = 0; !url.empty(); ++pages) {
    if (pages == most_pages)
      refuse("data.path: {} has too many files to list. Download those that you need", dataset.id);
    const ApiPage page = ask_api(settings, dataset, commit, url);
    if (!page.content.is_array()) refuse_foreign_answer("the files", dataset);
    entries.insert(entries.end(), page.content.begin(), page.content.end());
    url = page.next_url;
  }
  return entries;
}

}  // namespace pptrain
