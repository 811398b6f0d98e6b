#include "http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include <boost/algorithm/string/case_conv.hpp>
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

using Curl = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

struct Body {
  CURL* curl;
  int64_t unwanted;  ///< bytes before the offset, if the server sends the whole file
  const std::function<void(std::string_view)>& receive;
  std::exception_ptr error;
};

size_t on_body(char* data, size_t /*one*/, size_t size, void* state) {
  Body& body = *static_cast<Body*>(state);
  long status = 0;
  curl_easy_getinfo(body.curl, CURLINFO_RESPONSE_CODE, &status);
  if (status != 200 && status != 206) return size;
  const size_t skipped = status == 200 ? std::min<size_t>(body.unwanted, size) : 0;
  body.unwanted -= static_cast<int64_t>(skipped);
  note_progress();
  try {
    body.receive({data + skipped, size - skipped});
  } catch (...) {
    body.error = std::current_exception();  // it must not pass through libcurl's C frames
    return 0;
  }
  return size;
}

size_t on_header(char* data, size_t /*one*/, size_t size, void* state) {
  std::string line(data, size);
  line.erase(line.find_last_not_of(" \r\n") + 1);
  if (line.starts_with("HTTP/")) static_cast<HttpResponse*>(state)->headers.clear();  // of a redirect, or a proxy
  const size_t colon = line.find(':');
  const size_t value = line.find_first_not_of(": ", colon);
  if (value != std::string::npos) {
    const std::string name = boost::to_lower_copy(line.substr(0, colon));
    static_cast<HttpResponse*>(state)->headers[name] = line.substr(value);
  }
  return size;
}

Curl prepare(const HttpRequest& request) {
  Curl handle(curl_easy_init(), curl_easy_cleanup);
  expect(handle != nullptr, "libcurl to start");
  CURL* curl = handle.get();
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "pptrain");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 15L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, 60L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  if (const auto bundle = environment("SSL_CERT_FILE")) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle->c_str());
  if (const auto folder = environment("SSL_CERT_DIR")) curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());
  curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");  // sizes and ranges must be those of the file itself
  if (request.bearer_token) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.bearer_token->c_str());
  }
  return handle;
}

HttpResponse perform(CURL* curl) {
  HttpResponse response;
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &response);
  const CURLcode result = curl_easy_perform(curl);
  if (result != CURLE_OK) response.failure = curl_easy_strerror(result);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
  char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect) response.redirect = redirect;
  return response;
}

}  // namespace

HttpResponse http_head(const HttpRequest& request) {
  const Curl curl = prepare(request);
  curl_easy_setopt(curl.get(), CURLOPT_NOBODY, 1L);
  return perform(curl.get());
}

HttpResponse http_get(const HttpRequest& request, int64_t offset,
                      const std::function<void(std::string_view)>& receive) {
  const Curl curl = prepare(request);
  Body body{curl.get(), offset, receive, {}};
  if (offset > 0) curl_easy_setopt(curl.get(), CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  curl_easy_setopt(curl.get(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &body);
  HttpResponse response = perform(curl.get());
  if (body.error) std::rethrow_exception(body.error);
  return response;
}

std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), CURLU_GUESS_SCHEME);
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return url;
    origin += boost::to_lower_copy(std::string(text)) + " ";
    curl_free(text);
  }
  return origin;
}

std::string url_escape(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(curl_easy_escape(nullptr, text.c_str(), 0), curl_free);
  return escaped.get();
}

}  // namespace pptrain
