#include "hub_client.hpp"

#include <charconv>

#include "pptrain/base/error.hpp"
#include "retries.hpp"

namespace pptrain {
namespace {

constexpr int most_redirects = 10;

HttpRequest request_for(const HubSettings& settings, const std::string& model, const std::string& commit,
                        const std::string& file) {
  std::string url = fmt::format("{}/{}/resolve/{}", settings.endpoint, model, commit.empty() ? "main" : commit);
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

void throw_if_failed(const HttpResponse& response, const HubSettings& settings, const std::string& model,
                     const std::string& commit) {
  if (!response.failure.empty()) {
    refuse(
        "model.path: there is no folder {}, and the Hub cannot be reached: {}. Check the path, the network and "
        "HF_ENDPOINT; with a model that is already cached, set HF_HUB_OFFLINE=1",
        model, response.failure);
  }
  if (response.status < 400) return;
  if (const auto trouble = server_trouble(response)) fail("cannot download {}: {}", model, *trouble);

  const std::string code = response.header("x-error-code");
  const std::string message = response.header("x-error-message");
  const std::string set_token = fmt::format("set HF_TOKEN (a token was {}sent)", settings.token ? "" : "not ");
  if (code == "RevisionNotFound" && !commit.empty()) {
    refuse("model.path: {} has no commit {}. Check the hash after @. If you gave none, delete the model from {}", model,
           commit, settings.cache.string());
  }
  if (code == "GatedRepo") {
    refuse("model.path: {} is gated. Ask for access on its page on the Hub, and with the same account {}", model,
           set_token);
  }
  if (message.starts_with("Invalid credentials")) {
    refuse("model.path: the Hub rejects your token for {}. Set HF_TOKEN to a valid one, or run `hf auth login`", model);
  }
  if (message == "Access to this resource is disabled.") {
    refuse("model.path: the Hub has disabled {}. Choose another model", model);
  }
  if (response.status == 403) {
    refuse(
        "model.path: the Hub forbids access to {} (HTTP status 403). Check any proxy, and {} to a token that may read "
        "the model",
        model, set_token);
  }
  refuse(
      "model.path: there is no folder {}, and the Hub shows no such model (HTTP status {}). Check the spelling. For a "
      "private model, {}",
      model, response.status, set_token);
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

HubAnswer ask_hub(const HubSettings& settings, const std::string& model, const std::string& commit,
                  const std::string& file) {
  HttpResponse response = describe(request_for(settings, model, commit, file));
  if (response.header("x-error-code") == "EntryNotFound") return {HubAnswer::Kind::absent};
  if (response.status == 404 && response.header("x-error-code").empty() && file != "config.json") {
    throw_if_failed(describe(request_for(settings, model, commit, "config.json")), settings, model, commit);
    return {HubAnswer::Kind::absent_at_mirror};
  }
  throw_if_failed(response, settings, model, commit);

  std::string etag = linked_or_own(response, "x-linked-etag", "etag");
  std::erase_if(etag, [](char letter) { return letter == '"' || letter == 'W' || letter == '/'; });
  const std::string found_in = commit.empty() ? response.header("x-repo-commit") : commit;
  if (!is_hash(etag) || !is_hash(found_in)) {
    refuse("the answer about {} of {} is not the Hub's. Check HF_ENDPOINT and any proxy", file, model);
  }
  // By its commit, since main can move before the download.
  return {
      HubAnswer::Kind::found, found_in, {request_for(settings, model, found_in, file), file, size_in(response), etag}};
}

}  // namespace pptrain
