#pragma once

#include <functional>

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

/// A run's checkpoints, here and off the machine.
class CheckpointFolder {
 public:
  /// Runs checkpoint.fetch_command. What that brings stays beside the folder until `settle`.
  explicit CheckpointFolder(const Config& config);

  fs::path path_for(int64_t step) const;
  std::vector<fs::path> newest_first() const { return checkpoints_in(folder_); }
  int64_t stored_bytes() const;
  /// Of the newest readable checkpoint here, and of the newest fetched one.
  const std::optional<RunRecord>& local_record() const { return local_record_; }
  const std::optional<RunRecord>& fetched_record() const { return fetched_record_; }

  /// Among the local and the fetched checkpoints. Null if there is none. `accept` refuses the record of another run.
  std::unique_ptr<CheckpointReader> open_newest_intact(const std::vector<AdapterTensor>& tensors,
                                                       const std::function<void(const RunRecord&)>& accept);
  /// Renames the damaged checkpoints, so that they never count as kept, and moves `resumed` here if it was fetched.
  void settle(std::unique_ptr<CheckpointReader>& resumed);
  void remove_old() const;

  bool copies_away() const { return !settings_.copy_command.empty(); }
  /// Runs checkpoint.copy_command, and returns how it failed.
  std::optional<std::string> copy_away(const fs::path& checkpoint, const std::function<bool()>& keep_waiting) const;

 private:
  void fetch();
  std::optional<std::string> run(const std::string& line, const fs::path& folder, const fs::path& checkpoint,
                                 const std::function<bool()>& keep_waiting) const;

  const CheckpointSettings& settings_;
  fs::path folder_;
  TemporaryPath fetched_;
  std::optional<RunRecord> local_record_;
  std::optional<RunRecord> fetched_record_;
  std::vector<fs::path> damaged_;
};

}  // namespace pptrain
