#pragma once

// All that a resume needs, in one HDF5 file. docs/checkpoints.md describes the format.

#include <map>
#include <memory>

#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// The learning rate's schedule, apart from what [optimizer] says.
struct RateCurve {
  int64_t steps = 0;
  int64_t warmup_steps = 0;
  int64_t lengthened_at = 0;  ///< the step after which the run was last made longer
  double share_there = 1;     ///< if one of the first versions did that: that step's rate, over the longer schedule's
  double restart_share = 0;   ///< if a later one did: that step's rate, over the peak rate
};

/// In fp16, what the gradient of each target's loss is multiplied by, so that it does not underflow.
struct LossScale {
  double factor = 1024;
  int64_t steady_steps = 0;
};

/// Where a run stands.
struct Progress {
  int64_t step = 0;
  int64_t examples = 0;  ///< trained so far: the position in the data
  int64_t evaluated_step = -1;
  int64_t best_step = 0;  ///< 0 until a trained adapter is evaluated
  double best_loss = 0;
  RateCurve curve;
  LossScale loss_scale{};

  bool has_earlier_best() const { return best_step > 0 && best_step < step; }
};

/// By name, everything that decides a run's results.
using Identity = std::map<std::string, std::string>;
inline constexpr std::string_view tensor_prefix = "tensor ";  ///< before a frozen tensor's name, for its digest
inline constexpr const char* revision_key = "Hub revision";

struct RunRecord {
  Progress progress;
  Identity identity;
  std::string metrics;                     ///< the content of metrics.jsonl
  std::vector<uint8_t> int8_choice{};      ///< by matmul and direction; empty if the run is exact
  std::vector<double> reference_losses{};  ///< DPO's, by answer; 0 where it is not known yet
};

/// What is stored for each tensor of the adapter. The best adapter is there only if it is an earlier one.
enum class StatePart : uint8_t { weights, mean, variance, best_weights };
inline constexpr std::array trained_parts{StatePart::weights, StatePart::mean, StatePart::variance};

class Hdf5File;

class CheckpointWriter {
 public:
  /// The file gets its name in `commit`, once it is whole and on the disk.
  CheckpointWriter(const fs::path& path, const RunRecord& record);
  ~CheckpointWriter();

  /// Fails on values that are not finite.
  void add(StatePart part, const MatrixShape& tensor, std::span<const float> values);
  void commit();

 private:
  fs::path path_;
  TemporaryPath partial_;
  std::unique_ptr<Hdf5File> file_;
  File descriptor_;
  int64_t unsynced_bytes_ = 0;
};

/// Damage throws a plain error with the reason. A format from a later version is refused.
class CheckpointReader {
 public:
  explicit CheckpointReader(const fs::path& path);
  ~CheckpointReader();

  const fs::path& path() const { return path_; }
  const RunRecord& record() const { return record_; }
  std::vector<float> read(StatePart part, const MatrixShape& tensor) const;

 private:
  fs::path path_;
  std::unique_ptr<Hdf5File> file_;
  RunRecord record_;
};

std::string checkpoint_name(int64_t step);
int64_t step_of_checkpoint(const fs::path& checkpoint);
/// Newest first.
std::vector<fs::path> checkpoints_in(const fs::path& folder);
/// Of the newest checkpoint in `folder` that can be read.
std::optional<RunRecord> newest_record_in(const fs::path& folder);

}  // namespace pptrain
