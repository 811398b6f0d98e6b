#include "pptrain/run/adapter_folder.hpp"

#include <algorithm>

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

void set_aside_with_warning(const fs::path& path) {
  const fs::path aside = set_aside(path, "replaced");
  log("pptrain: warning: {} differs from what the run's checkpoints give, and is now {}", path.string(),
      aside.filename().string());
}

}  // namespace

int64_t AdapterFolder::step_in(const CheckpointReader& checkpoint) const {
  const Progress& progress = checkpoint.record().progress;
  return part_ == StatePart::best_weights ? progress.best_step : progress.step;
}

bool AdapterFolder::has_weights_of(const CheckpointReader& checkpoint) const {
  try {
    const SafetensorsReader stored(folder_ / adapter_weights_name);
    return step_in(checkpoint) > 0 && stored.names().size() == tensors_.size() &&
           std::ranges::all_of(tensors_, [&](const AdapterTensor& tensor) {
             note_progress();
             const MatrixShape& shape = tensor.shape;
             return stored.matrix(shape.name, shape.rows, shape.columns, adapter_config_name).read_floats() ==
                    checkpoint.read(part_, shape);
           });
  } catch (const std::exception&) {  // either file is damaged
    return false;
  }
}

void AdapterFolder::inspect(const CheckpointFolder& checkpoints, const CheckpointReader& latest) {
  if (!fs::exists(folder_)) return;
  // A job that died after writing a checkpoint, but before its adapters, leaves those of the previous checkpoint.
  const auto is_of_earlier = [&](const fs::path& path) {
    try {
      return has_weights_of(CheckpointReader(path));
    } catch (const std::exception&) {
      return false;
    }
  };
  if (has_weights_of(latest)) {
    shown_step_ = step_in(latest);
  } else if (std::ranges::none_of(checkpoints.newest_first(), is_of_earlier)) {
    return set_aside_with_warning(folder_);
  }
  for (const auto& [name, text] : companions_) {
    const fs::path file = folder_ / name;
    if (fs::exists(file) && read_file(file) == text) continue;
    if (fs::exists(file)) set_aside_with_warning(file);
    make_folder(file.parent_path());
    replace_file(file, text);
  }
}

void AdapterFolder::write_weights(const CheckpointReader& latest, const fs::path& file,
                                  const std::function<void()>& on_work) const {
  std::vector<TensorEntry> entries;
  for (const AdapterTensor& tensor : tensors_) {
    const MatrixShape& shape = tensor.shape;
    const auto sizes =
        tensor.part == LoraPart::magnitudes ? std::vector{shape.columns} : std::vector{shape.rows, shape.columns};
    entries.emplace_back(TensorEntry{shape.name, {}, sizes}).set_type(DType::f32);
  }
  File weights(file, File::Mode::replace);
  weights.write(safetensors_header(entries, {{"step", std::to_string(step_in(latest))}}));
  for (const AdapterTensor& tensor : tensors_) {
    const std::vector<float> values = latest.read(part_, tensor.shape);
    weights.write(std::as_bytes(std::span(values)));
    weights.start_sync();
    on_work();
  }
  weights.sync();
}

void AdapterFolder::show(const CheckpointReader& latest, const std::function<void()>& on_work) {
  const TemporaryPath partial(partial_name_of(folder_));
  if (step_in(latest) == shown_step_ && (shown_step_ == 0 || fs::exists(folder_))) return;
  make_folder(partial.get());
  write_weights(latest, partial.get() / adapter_weights_name, on_work);
  if (fs::exists(folder_)) {
    // NFS cannot swap folders, and within a run only the weights change.
    rename_durably(partial.get() / adapter_weights_name, folder_ / adapter_weights_name);
  } else {
    write_files(partial.get(), companions_);
    File(partial.get(), File::Mode::read).sync();
    rename_durably(partial.get(), folder_);
  }
  shown_step_ = step_in(latest);
}

}  // namespace pptrain
