#pragma once

#include <condition_variable>
#include <deque>
#include <future>

#include "pptrain/run/adapter_folder.hpp"

namespace pptrain {

inline constexpr std::array adapter_folder_names{"adapter", "best_adapter"};

/// Writes a checkpoint in the background, then the adapters that it holds, then copies it off the machine.
/// A failure there is thrown by the next call here.
class Saver {
 public:
  /// `latest` is the checkpoint that the run continues, if any. What it holds is restored where it is missing.
  /// `companions` are the files that stand beside an adapter's weights.
  Saver(const fs::path& output_dir, const CheckpointFolder& folder, std::vector<AdapterTensor> tensors,
        FileTexts companions, std::unique_ptr<CheckpointReader> latest);

  bool is_busy();
  /// Then `add` takes the values, ordered by StatePart and then by tensor.
  /// With `keep_old`, no older checkpoint is deleted.
  void begin(RunRecord record, bool keep_old);
  /// Waits only if the values would take too much of the host's memory.
  void add(std::vector<float> values);
  void wait();
  /// Until the newest checkpoint is safe on this machine.
  void wait_for_disk();
  /// Waits, and throws unless the newest checkpoint has been copied.
  void finish();

 private:
  void wait_for(const std::function<bool()>& done);
  std::vector<float> take();
  void write(const RunRecord& record);
  void export_adapters();
  void copy_away();

  const CheckpointFolder& folder_;
  std::vector<AdapterTensor> tensors_;
  FileTexts companions_;
  std::array<AdapterFolder, 2> adapters_;
  std::unique_ptr<CheckpointReader> latest_;
  bool copied_ = false;

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::deque<std::vector<float>> queue_;
  std::atomic<int64_t> queued_bytes_;
  int64_t room_bytes_ = 0;
  /// Counts as the rank's progress only while the rank waits for the saver, so that it cannot hide a hang in training.
  std::atomic<uint64_t> work_done_;
  std::atomic<bool> copy_is_outdated_;
  std::atomic<int64_t> step_in_copy_;  ///< 0 unless checkpoint.copy_command runs
  std::future<void> job_;
};

}  // namespace pptrain
