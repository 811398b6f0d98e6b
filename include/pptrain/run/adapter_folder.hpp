#pragma once

#include "pptrain/run/checkpoint_folder.hpp"

namespace pptrain {

/// adapter/ or best_adapter/: a view of the run's newest checkpoint. It replaces only what a checkpoint also holds.
class AdapterFolder {
 public:
  /// `companions` are all its files but the weights. They and `tensors` must outlive it.
  AdapterFolder(fs::path folder, StatePart part, const std::vector<AdapterTensor>& tensors, const FileTexts& companions)
      : folder_(std::move(folder)), part_(part), tensors_(tensors), companions_(companions) {}

  /// Before the first `show`. Sets aside what the run cannot have written, or what has been damaged or edited since.
  void inspect(const CheckpointFolder& checkpoints, const CheckpointReader& latest);
  /// The folder appears whole or not at all, and its weights change atomically.
  void show(const CheckpointReader& latest, const std::function<void()>& on_work);

 private:
  int64_t step_in(const CheckpointReader& checkpoint) const;
  bool has_weights_of(const CheckpointReader& checkpoint) const;
  void write_weights(const CheckpointReader& latest, const fs::path& file, const std::function<void()>& on_work) const;

  fs::path folder_;
  StatePart part_;
  const std::vector<AdapterTensor>& tensors_;
  const FileTexts& companions_;
  int64_t shown_step_ = 0;
};

}  // namespace pptrain
