#include "pptrain/base/log.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/files.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

constexpr std::string_view erase_line = "\r\033[K";
std::mutex output_mutex;
bool bar_on_screen = false;

/// 0 if the output is no terminal. mpirun gives its ranks pipes, so there its own output decides.
int terminal_width() {
  const std::string process = launched_by_mpirun() ? std::to_string(getppid()) : "self";
  const std::string output = fmt::format("/proc/{}/fd/2", process);
  std::error_code ignored;
  if (!fs::is_character_file(output, ignored)) return 0;
  const int descriptor = open(output.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK);
  winsize size{};
  const bool terminal = ioctl(descriptor, TIOCGWINSZ, &size) == 0;
  close(descriptor);
  if (!terminal) return 0;
  return size.ws_col > 0 ? size.ws_col : 80;
}

void print(std::string_view text, bool is_bar) {
  const std::lock_guard lock(output_mutex);
  const std::string output = fmt::format("{}{}", bar_on_screen ? erase_line : "", text);
  std::fputs(output.c_str(), stderr);
  bar_on_screen = is_bar;
}

}  // namespace

void log_line(std::string_view line) { print(fmt::format("{}\n", line), false); }

std::string format_bytes(int64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  if (bytes >= gibibyte) return fmt::format("{:.2f} GiB", amount / gibibyte);
  if (bytes >= mebibyte) return fmt::format("{:.1f} MiB", amount / mebibyte);
  return fmt::format("{:.1f} KiB", amount / kibibyte);
}

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole >= 3600) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  return whole >= 60 ? fmt::format("{}m{:02}s", whole / 60, whole % 60) : fmt::format("{}s", whole);
}

std::string list_some(std::span<const std::string> items, size_t most, std::string_view separator) {
  const std::string named = fmt::to_string(fmt::join(items.first(std::min(most, items.size())), separator));
  return items.size() > most ? fmt::format("{}{}and {} more", named, separator, items.size() - most) : named;
}

ProgressBar::ProgressBar(std::string title, int64_t total, int64_t already_done)
    : title_(std::move(title)), total_(total), already_done_(already_done) {}

ProgressBar::~ProgressBar() { print("", false); }

void ProgressBar::update(int64_t done, std::string_view detail) {
  note_progress();
  static const int width = terminal_width();
  const double now = clock_.seconds();
  const bool ending = done >= total_ && shown_at_ > 0;
  if (done <= already_done_ || (now - shown_at_ < (width > 0 ? 0.2 : 5.0) && !ending)) return;
  shown_at_ = now;

  const double share = std::min(1.0, static_cast<double>(done) / static_cast<double>(total_));
  const double left = now * static_cast<double>(total_ - done) / static_cast<double>(done - already_done_);
  const std::string status = fmt::format("{:3.0f}%  {}  {} left", 100 * share, detail, format_duration(left));
  if (width == 0) return log("{} {}", title_, status);
  const int cells = std::clamp(width - static_cast<int>(title_.size() + status.size()) - 5, 0, 30);
  const std::string filled(static_cast<size_t>(share * cells), '#');
  print(fmt::format("{} [{:-<{}}] {}", title_, filled, cells, status).substr(0, width - 1), true);
}

}  // namespace pptrain
