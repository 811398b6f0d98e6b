#pragma once

#include <mutex>

#include "pptrain/base/log.hpp"
#include "pptrain/formats/event_file.hpp"
#include "pptrain/run/report_page.hpp"

namespace pptrain {

inline constexpr const char* report_name = "report.html";

/// TensorBoard's events and report.html. Both are views of the rows of metrics.jsonl.
class Watching {
 public:
  static bool shows_finished(const fs::path& output_dir);

  Watching(const fs::path& output_dir, RunDescription run, std::string_view earlier_rows);

  void add(std::string_view row);
  void show_ranks(std::vector<RankView> ranks);
  /// Any thread may call this, at any time.
  void end(RunState state, std::string alert);

 private:
  void note(std::string_view row, double unix_seconds);
  void write_page();

  std::mutex mutex_;
  fs::path page_;
  RunDescription run_;
  EventFile events_;
  Curves curves_;
  Stopwatch since_page_;
};

}  // namespace pptrain
