#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

namespace pptrain {

struct HttpRequest {
  std::string url;
  std::optional<std::string> bearer_token;  ///< never follows a redirect to another host
};

struct HttpResponse {
  std::string failure;  ///< why the exchange broke off; empty if it did not
  long status = 0;
  std::map<std::string, std::string> headers;  ///< by lower-case name
  std::string redirect;

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

/// Does not follow redirects.
HttpResponse http_head(const HttpRequest& request);
/// Passes the body from `offset` on to `receive`, also where the server ignores ranges. Error pages are dropped.
HttpResponse http_get(const HttpRequest& request, int64_t offset, const std::function<void(std::string_view)>& receive);
/// Equal for two addresses if their scheme, host and port are.
std::string origin_of(const std::string& url);
std::string url_escape(const std::string& text);

}  // namespace pptrain
