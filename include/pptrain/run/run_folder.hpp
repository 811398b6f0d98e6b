#pragma once

#include "pptrain/model/model_setup.hpp"
#include "pptrain/run/claim.hpp"
#include "pptrain/run/identity.hpp"
#include "pptrain/run/metrics.hpp"
#include "pptrain/run/saver.hpp"

namespace pptrain {

/// What the lines about one run of a sweep start with.
inline std::string log_prefix(const Config& config) { return config.name.empty() ? "" : config.name + ": "; }

/// output_dir through the life of a job. Only rank 0 has one.
class RunFolder {
 public:
  explicit RunFolder(const Config& config) : config_(config), claim_(config.output_dir), checkpoints_(config) {}

  /// The run that is here or was fetched.
  StoredRun stored() const;

  /// Where the job starts. Refuses a folder that holds another run, or lacks the room for this one.
  Progress find_start(Identity identity, const ModelSetup& model, int64_t steps, bool evaluates);
  /// Null at step 0, and after `open`.
  const CheckpointReader* resumed() const { return resumed_.get(); }
  void add_identity(const Identity& more);
  /// Up to here nothing of the run was changed. This sets the folder back to its checkpoint.
  /// `companions` are the files to write beside the adapters' weights, and `settings` is the resolved config.
  void open(FileTexts companions, const ModelSetup& model, int64_t steps, const std::string& settings);

  Metrics& metrics() { return *metrics_; }
  Saver& saver() { return *saver_; }
  void record(const StepResult& result);
  /// By checkpoint.every_minutes. A slow disk or copy postpones the save, instead of holding up the training.
  bool save_is_due();
  /// It adds the identity and the metrics to `record`.
  void begin_saving(RunRecord record, bool keep_old);
  void close(RunState state, const std::string& alert);

 private:
  void require_this_run(const RunRecord& stored, int64_t steps) const;
  void require_one_run() const;
  void require_no_results() const;
  void require_room(const std::vector<AdapterTensor>& tensors, bool evaluates) const;

  const Config& config_;
  Claim claim_;
  CheckpointFolder checkpoints_;
  Identity identity_;
  std::unique_ptr<CheckpointReader> resumed_;
  std::optional<Metrics> metrics_;
  std::optional<Saver> saver_;
  Stopwatch since_saving_;
};

}  // namespace pptrain
