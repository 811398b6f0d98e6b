#pragma once

#include <mutex>

#include "pptrain/base/log.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/run/report_page.hpp"

namespace pptrain {

/// Compares the runs of a sweep: in report.html beside their folders, and in a table.
class SweepReport {
 public:
  /// Refuses an output_dir that holds a single run, or a report.html of the user's.
  static void check_folder(const Config& config);

  /// `steps` is by run.
  SweepReport(const Config& config, const std::vector<int64_t>& steps, std::string summary);

  /// `rows` is all of that run's metrics.jsonl so far.
  void follow(size_t run, std::string_view rows, RunState state);
  void show_ranks(std::vector<RankView> ranks);
  /// Any thread may call this, at any time.
  void end(RunState state, std::string alert);
  /// The best run first.
  std::string table() const;

 private:
  struct Entry {
    std::string name;
    std::string settings;  ///< those in which the runs differ
    int64_t steps = 0;
    Curves curves{};
    size_t bytes_read = 0;
    RunState state = RunState::running;
  };
  std::vector<std::vector<std::string>> cells() const;
  void write_page();

  std::mutex mutex_;
  fs::path page_;
  RunDescription sweep_;
  std::vector<Entry> entries_;
  Stopwatch since_page_;
};

}  // namespace pptrain
