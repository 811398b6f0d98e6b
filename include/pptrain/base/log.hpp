#pragma once

// Everything that a person watches goes to standard error.

#include <fmt/format.h>

#include <chrono>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace pptrain {

void log_line(std::string_view line);

template <class... Args>
void log(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::format(format, std::forward<Args>(args)...));
}

std::string format_bytes(int64_t bytes);
std::string format_duration(double seconds);
/// The first `most` items, and how many more there are.
std::string list_some(std::span<const std::string> items, size_t most, std::string_view separator);

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// A bar on a terminal, and a plain line every few seconds in a log file. Work that ends at once prints nothing.
class ProgressBar {
 public:
  ProgressBar(std::string title, int64_t total, int64_t already_done = 0);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(int64_t done, std::string_view detail);

 private:
  std::string title_;
  int64_t total_;
  int64_t already_done_;
  Stopwatch clock_;
  double shown_at_ = 0;
};

}  // namespace pptrain
