#include "retries.hpp"

#include <cmath>
#include <regex>
#include <thread>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

constexpr double longest_requested_pause = 900;  // seconds; three of the Hub's windows

bool is_rate_limit(const HttpResponse& response) { return response.status == 429; }
bool is_server_error(const HttpResponse& response) { return response.status >= 500 || response.status == 408; }

struct Patience {
  int retries;
  double longest_pause;  ///< in seconds, unless the server names one
};

Patience patience_with(const HttpResponse& response) {
  if (is_rate_limit(response)) return {9, 60};  // together they outlast the Hub's window of 300 s
  if (is_server_error(response)) return {5, 8};
  return {response.failure.empty() ? 0 : 3, 4};
}

std::optional<double> requested_pause(const HttpResponse& response) {
  static const std::regex window_used_up(R"(;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9}))");
  static const std::regex seconds(R"(\d{1,9})");
  const std::string limit = response.header("ratelimit");
  std::smatch found;
  // The time left is rounded down.
  if (is_rate_limit(response) && std::regex_search(limit, found, window_used_up)) return std::stod(found.str(1)) + 1;
  const std::string after = response.header("retry-after");
  return std::regex_match(after, seconds) ? std::optional(std::stod(after)) : std::nullopt;
}

/// It counts as progress, since the pause can be longer than the watchdog's patience.
void pause_for(double seconds) {
  for (const Stopwatch clock; clock.seconds() < seconds; note_progress()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace

HttpResponse with_retries(const std::function<HttpResponse()>& ask) {
  for (int retry = 0;; ++retry) {
    HttpResponse response = ask();
    const Patience patience = patience_with(response);
    const double pause = requested_pause(response).value_or(std::min(std::pow(4, retry - 1), patience.longest_pause));
    if (retry >= patience.retries || pause > longest_requested_pause) return response;
    if (is_rate_limit(response)) log("The Hub's rate limit is reached. Waiting {:g} s", pause);
    if (is_server_error(response)) log("The Hub answers with HTTP status {}. Waiting {:g} s", response.status, pause);
    pause_for(pause);
  }
}

std::optional<std::string> server_trouble(const HttpResponse& response) {
  if (is_rate_limit(response)) {
    return "the Hub's rate limit (HTTP status 429) does not lift. Try again later. Without HF_TOKEN, all who share "
           "your network address share one limit";
  }
  if (!is_server_error(response)) return std::nullopt;
  return fmt::format("the Hub has a server error (HTTP status {}). Try again later", response.status);
}

}  // namespace pptrain
