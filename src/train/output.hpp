#pragma once

#include <optional>

#include "pptrain/core/files.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/formats/adapter.hpp"

namespace pptrain {

struct StepResult {
  int64_t step = 0;
  double loss = 0;
  double gradient_norm = 0;
  double learning_rate = 0;
  int64_t tokens = 0;
  double seconds = 0;
};

/// The run's folder, and what the user sees of its progress. Only rank 0 has one.
class Output {
 public:
  /// Claims the folder. Refuses one that another job uses, or that holds a result.
  explicit Output(fs::path folder);

  fs::path adapter_folder() const { return folder_ / "adapter"; }
  void require_room_for(const std::vector<AdapterTensor>& adapter) const;
  void start(int64_t steps);
  /// The time left is estimated from here on.
  void show_progress() { bar_.emplace("Training", steps_); }
  void record(const StepResult& result);
  void record_evaluation(int64_t step, double loss);
  void finish();

 private:
  fs::path folder_;
  std::optional<File> claim_;
  std::optional<File> metrics_;
  std::optional<ProgressBar> bar_;
  int64_t steps_ = 0;
  int64_t tokens_ = 0;
  double seconds_ = 0;
};

}  // namespace pptrain
