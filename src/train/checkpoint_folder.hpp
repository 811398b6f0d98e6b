#pragma once

#include <fmt/format.h>

#include <functional>

#include "pptrain/config/config.hpp"
#include "pptrain/formats/adapter.hpp"
#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

/// A run's checkpoints, here and off the machine.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(const Config& config);

  fs::path path_for(int64_t step) const { return folder_ / fmt::format("step-{:06}.h5", step); }
  int64_t stored_bytes() const;
  /// Empty if no checkpoint can be read.
  Identity newest_identity() const;

  /// Null if there is none at all. `accept` refuses the record of another run, before its tensors are verified.
  std::unique_ptr<CheckpointReader> open_newest_intact(const std::vector<AdapterTensor>& tensors,
                                                       const std::function<void(const RunRecord&)>& accept);
  /// Renames those that were passed over, so that they never count as kept.
  void set_damaged_aside();
  void remove_old() const;

  /// These run the user's commands, if there are any.
  void fetch() const;
  /// Returns how it failed.
  std::optional<std::string> copy_away(const fs::path& checkpoint, const std::function<bool()>& keep_waiting) const;

 private:
  std::vector<fs::path> newest_first() const;
  std::optional<std::string> run(const std::string& line, const fs::path& checkpoint,
                                 const std::function<bool()>& keep_waiting) const;

  const CheckpointSettings& settings_;
  fs::path folder_;
  std::vector<fs::path> damaged_;
};

}  // namespace pptrain
