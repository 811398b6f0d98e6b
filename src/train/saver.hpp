#pragma once

#include <condition_variable>
#include <deque>
#include <future>

#include "checkpoint_folder.hpp"
#include "pptrain/model/setup.hpp"

namespace pptrain {

/// Writes a checkpoint in the background, then the adapters that it holds, then copies it off the machine.
/// A failure there is thrown by the next call here.
class Saver {
 public:
  /// `latest` is the checkpoint that the run continues, if any. What it holds is restored where it is missing.
  Saver(const fs::path& output_dir, const CheckpointFolder& folder, ModelFiles& files,
        std::optional<std::string> chat_template, const ModelSetup& model, std::unique_ptr<CheckpointReader> latest);

  bool is_busy();
  /// After it, `add` takes the values: part by part, and in each tensor by tensor.
  void begin(RunRecord record);
  /// Waits only if the values would take too much of the host's memory.
  void add(std::vector<float> values);
  void wait();
  /// Waits, and fails unless the newest checkpoint has been copied.
  void finish();

 private:
  void wait_for(const std::function<bool()>& done);
  std::vector<float> take();
  void write(const RunRecord& record);
  void export_adapter(const char* name, StatePart part, int64_t step);
  void export_adapters();
  void copy_away();

  fs::path output_dir_;
  const CheckpointFolder& folder_;
  ModelFiles& files_;
  std::optional<std::string> chat_template_;
  const ModelSetup& model_;
  std::unique_ptr<CheckpointReader> latest_;
  bool copied_ = false;

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::deque<std::vector<float>> queue_;
  std::atomic<int64_t> queued_bytes_;
  int64_t room_bytes_ = 0;
  /// Counts as the rank's progress only while that waits for it, so that it hides no hang of the training.
  std::atomic<uint64_t> work_done_;
  std::atomic<bool> copy_is_outdated_;
  std::future<void> job_;
};

}  // namespace pptrain
