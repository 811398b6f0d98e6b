#pragma once

#include "pptrain/core/log.hpp"
#include "pptrain/formats/event_file.hpp"
#include "report_page.hpp"

namespace pptrain {

/// TensorBoard's events and report.html. Both are views of the rows of metrics.jsonl.
class Watching {
 public:
  /// False also if a newer page was cut short.
  static bool has_page(const fs::path& output_dir);

  Watching(const fs::path& output_dir, RunDescription run, std::string_view earlier_rows);

  void add(std::string_view row);
  void show_ranks(std::vector<RankView> ranks);
  void finish() { write_page(false); }

 private:
  void note(std::string_view row, double unix_seconds);
  void write_page(bool running);

  fs::path page_;
  RunDescription run_;
  EventFile events_;
  Curves curves_;
  Stopwatch since_page_;
};

}  // namespace pptrain
