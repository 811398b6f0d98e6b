#include "pptrain/run/checkpoint_folder.hpp"

#include <algorithm>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "user_command.hpp"

namespace pptrain {
namespace {

void verify(const CheckpointReader& checkpoint, const std::vector<AdapterTensor>& tensors) {
  for (const AdapterTensor& tensor : tensors) {
    for (const StatePart part : trained_parts) checkpoint.read(part, tensor.shape);
    if (checkpoint.record().progress.has_earlier_best()) checkpoint.read(StatePart::best_weights, tensor.shape);
    note_progress();
  }
}

}  // namespace

CheckpointFolder::CheckpointFolder(const Config& config)
    : settings_(config.checkpoint), folder_(config.output_dir / "checkpoints"), fetched_(partial_name_of(folder_)) {
  if (copies_away() && settings_.fetch_command.empty()) {
    refuse(
        "checkpoint.copy_command is set, but checkpoint.fetch_command is not, so on a new machine the run would start "
        "again and overwrite its own backup. Add a fetch_command that copies the backup into \"$PPTRAIN_CHECKPOINTS\"");
  }
  make_folder(folder_);
  if (!settings_.fetch_command.empty()) fetch();
  local_record_ = newest_record_in(folder_);
}

fs::path CheckpointFolder::path_for(int64_t step) const { return folder_ / checkpoint_name(step); }

int64_t CheckpointFolder::stored_bytes() const {
  int64_t bytes = 0;
  for (const fs::path& folder : {folder_, fetched_.get()}) {
    for (const fs::path& path : checkpoints_in(folder)) bytes += static_cast<int64_t>(fs::file_size(path));
  }
  return bytes;
}

std::unique_ptr<CheckpointReader> CheckpointFolder::open_newest_intact(
    const std::vector<AdapterTensor>& tensors, const std::function<void(const RunRecord&)>& accept) {
  std::vector<fs::path> paths;  // of two with one step, the local one is first
  std::ranges::merge(newest_first(), checkpoints_in(fetched_.get()), std::back_inserter(paths), std::greater(),
                     step_of_checkpoint, step_of_checkpoint);
  for (const fs::path& path : paths) {
    note_progress("verifying " + path.string());
    const File readable(path, File::Mode::read);  // a lack of permission is no damage
    try {
      auto checkpoint = std::make_unique<CheckpointReader>(path);
      accept(checkpoint->record());
      verify(*checkpoint, tensors);
      return checkpoint;
    } catch (const Refusal&) {
      throw;
    } catch (const std::exception& error) {
      const bool is_local = path.parent_path() == folder_;
      log("pptrain: warning: {} is damaged, and is passed over: {}",
          is_local ? path.string() : "the fetched " + path.filename().string(), error.what());
      if (is_local) damaged_.push_back(path);
    }
  }
  if (paths.empty()) return nullptr;
  refuse(
      "output_dir: every checkpoint {} is damaged. Restore one from a copy, or choose another output_dir; "
      "lora.init_from starts there from an adapter",
      damaged_.empty() ? "that checkpoint.fetch_command fetched" : "in " + folder_.string());
}

void CheckpointFolder::settle(std::unique_ptr<CheckpointReader>& resumed) {
  for (const fs::path& path : std::exchange(damaged_, {})) set_aside(path, "damaged");
  if (resumed && resumed->path().parent_path() != folder_) {
    const fs::path adopted = folder_ / resumed->path().filename();
    File(resumed->path(), File::Mode::read).sync();
    rename_durably(resumed->path(), adopted);
    resumed = std::make_unique<CheckpointReader>(adopted);
  }
  fs::remove_all(fetched_.get());
}

void CheckpointFolder::remove_old() const {
  const std::vector<fs::path> paths = newest_first();
  for (size_t i = settings_.keep; i < paths.size(); ++i) fs::remove(paths[i]);
}

std::optional<std::string> CheckpointFolder::run(const std::string& line, const fs::path& folder,
                                                 const fs::path& checkpoint,
                                                 const std::function<bool()>& keep_waiting) const {
  std::vector variables{"PPTRAIN_CHECKPOINTS=" + fs::absolute(folder).string(),
                        "PPTRAIN_RUN=" + fs::absolute(folder_).lexically_normal().parent_path().filename().string()};
  if (!checkpoint.empty()) variables.push_back("PPTRAIN_CHECKPOINT=" + fs::absolute(checkpoint).string());
  const Stopwatch clock;
  return run_user_command(line, std::move(variables),
                          [&] { return keep_waiting() && clock.seconds() < 60 * settings_.command_minutes; });
}

void CheckpointFolder::fetch() {
  note_progress("running checkpoint.fetch_command");
  make_folder(fetched_.get());
  const auto failure = run(settings_.fetch_command, fetched_.get(), {}, [] {
    note_progress();
    return true;
  });
  if (failure) {
    refuse(
        "checkpoint.fetch_command {}, so the run's newest checkpoint may be missing. Repair the command; it must also "
        "succeed when there is nothing to fetch yet, within checkpoint.command_minutes",
        *failure);
  }
  fetched_record_ = newest_record_in(fetched_.get());
  if (!checkpoints_in(fetched_.get()).empty()) return;
  // Starting again would then overwrite the backup.
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(fetched_.get())) {
    if (checkpoints_in(entry).empty()) continue;
    refuse(
        "checkpoint.fetch_command put the checkpoints into a subfolder, {}. Make it copy the files themselves into "
        "\"$PPTRAIN_CHECKPOINTS\"",
        entry.path().lexically_relative(fetched_.get()).string());
  }
}

std::optional<std::string> CheckpointFolder::copy_away(const fs::path& checkpoint,
                                                       const std::function<bool()>& keep_waiting) const {
  const auto failure = run(settings_.copy_command, folder_, checkpoint, keep_waiting);
  if (!failure) return std::nullopt;
  return fmt::format("checkpoint.copy_command {}, so {} is only on this machine", *failure, checkpoint.string());
}

}  // namespace pptrain
