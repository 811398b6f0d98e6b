#pragma once

#include <optional>
#include <vector>

#include "pptrain/base/files.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/run/watching.hpp"

namespace pptrain {

inline constexpr const char* metrics_name = "metrics.jsonl";
inline constexpr std::string_view metrics_row_start = R"({"step": )";

/// Further fields of a row, by name.
using Figures = std::vector<std::pair<std::string, double>>;

struct StepResult {
  int64_t step = 0;
  double loss = 0;
  double gradient_norm = 0;
  double learning_rate = 0;
  int64_t tokens = 0;
  double seconds = 0;
  double epoch = 0;
  std::optional<double> int8_share;
  Figures figures;
};

void log_throughput(int64_t tokens, double seconds);

/// metrics.jsonl, and what the user sees of a run's progress.
class Metrics {
 public:
  /// The file then holds `rows`, which are those of the checkpoint, and nothing else.
  Metrics(const fs::path& path, std::string rows, int64_t steps, std::string log_prefix);

  /// From here on, the rows also reach TensorBoard and report.html.
  std::shared_ptr<Watching> watch(RunDescription run) {
    return watching_ = std::make_shared<Watching>(file_.path().parent_path(), std::move(run), rows_);
  }
  void show_ranks(std::vector<RankView> ranks) { watching_->show_ranks(std::move(ranks)); }

  const std::string& rows() const { return rows_; }
  /// The time left is estimated from the first call on.
  void show_progress(int64_t steps_done) {
    if (!bar_) bar_.emplace("Training", steps_, steps_done);
  }
  void record(const StepResult& result);
  /// The sets are named only if there are several.
  void record_evaluation(int64_t step, double loss, const Figures& sets, const Figures& figures);
  void finish();
  /// A warning if the last evaluation is worse than step 0's, and otherwise empty. `start` names the model at step 0.
  std::string regression_from(std::string_view start) const;
  void show_end(RunState state, std::string alert) {
    if (watching_) watching_->end(state, std::move(alert));
  }

 private:
  void append(const std::string& row);

  std::string rows_;
  File file_;
  int64_t steps_;
  std::string log_prefix_;
  std::optional<ProgressBar> bar_;
  std::shared_ptr<Watching> watching_;
  int64_t tokens_ = 0;
  double seconds_ = 0;
};

}  // namespace pptrain
