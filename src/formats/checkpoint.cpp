#include "pptrain/formats/checkpoint.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "hdf5.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(RateCurve, steps, warmup_steps, lengthened_at, share_there,
                                                restart_share)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossScale, factor, steady_steps)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Progress, step, examples, evaluated_step, best_step, best_loss, curve,
                                                loss_scale)

namespace {

constexpr int64_t format_version = 1;
// One sync of gigabytes could pass for a hang on a slow disk.
constexpr int64_t bytes_between_syncs = 128 * mebibyte;

MatrixShape in_group(StatePart part, const MatrixShape& tensor) {
  constexpr std::array groups{"adapter", "adamw_mean", "adamw_variance", "best_adapter"};
  return {fmt::format("{}/{}", groups.at(static_cast<size_t>(part)), tensor.name), tensor.rows, tensor.columns};
}

}  // namespace

CheckpointWriter::CheckpointWriter(const fs::path& path, const RunRecord& record)
    : path_(path),
      partial_(path.parent_path() / "checkpoint.partial"),
      file_(std::make_unique<Hdf5File>(partial_.get(), File::Mode::replace)),
      descriptor_(partial_.get(), File::Mode::append) {
  file_->set_attribute("format_version", format_version);
  file_->set_attribute("step", record.progress.step);
  Json progress = record.progress;
  if (!record.int8_choice.empty()) progress["in_8_bits"] = record.int8_choice;
  if (!record.reference_losses.empty()) progress["reference_losses"] = record.reference_losses;
  file_->write("progress", progress.dump());
  file_->write("identity", Json(record.identity).dump());
  file_->write("metrics", record.metrics);
}

CheckpointWriter::~CheckpointWriter() = default;

void CheckpointWriter::add(StatePart part, const MatrixShape& tensor, std::span<const float> values) {
  const MatrixShape stored = in_group(part, tensor);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    fail("{} has become non-finite, and was not saved. Lower optimizer.learning_rate, in a new output_dir",
         stored.name);
  }
  file_->write(stored, values);
  descriptor_.start_sync();
  unsynced_bytes_ += static_cast<int64_t>(values.size_bytes());
  if (unsynced_bytes_ < bytes_between_syncs) return;
  descriptor_.sync();
  unsynced_bytes_ = 0;
}

void CheckpointWriter::commit() {
  file_->close();
  descriptor_.sync();
  rename_durably(partial_.get(), path_);
}

CheckpointReader::CheckpointReader(const fs::path& path)
    : path_(path), file_(std::make_unique<Hdf5File>(path, File::Mode::read)) {
  if (const int64_t version = file_->attribute("format_version"); version > format_version) {
    refuse("{} has format version {}, and this pptrain reads up to {}. Update pptrain", path.string(), version,
           format_version);
  }
  const Json progress = parse_json(file_->read_text("progress"));
  record_ = {progress, parse_json(file_->read_text("identity")), file_->read_text("metrics"),
             field_or(progress, "in_8_bits", std::vector<uint8_t>()),
             field_or(progress, "reference_losses", std::vector<double>())};
}

CheckpointReader::~CheckpointReader() = default;

std::vector<float> CheckpointReader::read(StatePart part, const MatrixShape& tensor) const {
  const bool best_is_latest = part == StatePart::best_weights && !record_.progress.has_earlier_best();
  return file_->read(in_group(best_is_latest ? StatePart::weights : part, tensor));
}

std::string checkpoint_name(int64_t step) { return fmt::format("step-{:06}.h5", step); }

int64_t step_of_checkpoint(const fs::path& checkpoint) {
  const std::string name = checkpoint.filename();
  int64_t step = 0;
  std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
  return step;
}

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  if (!fs::is_directory(folder)) return paths;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename() == checkpoint_name(step_of_checkpoint(entry))) paths.push_back(entry);
  }
  std::ranges::sort(paths, std::greater(), step_of_checkpoint);
  return paths;
}

std::optional<RunRecord> newest_record_in(const fs::path& folder) {
  for (const fs::path& path : checkpoints_in(folder)) {
    try {
      return CheckpointReader(path).record();
    } catch (const std::exception&) {
      continue;  // a resume reports it
    }
  }
  return std::nullopt;
}

}  // namespace pptrain
