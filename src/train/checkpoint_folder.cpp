#include "checkpoint_folder.hpp"

#include <charconv>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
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
    : settings_(config.checkpoint), folder_(config.output_dir / "checkpoints") {
  make_folder(folder_);
}

std::vector<fs::path> CheckpointFolder::newest_first() const {
  std::map<int64_t, fs::path, std::greater<>> by_step;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
    if (entry.path() == path_for(step)) by_step[step] = entry.path();
  }
  std::vector<fs::path> paths;
  paths.reserve(by_step.size());
  for (const auto& [step, path] : by_step) paths.push_back(path);
  return paths;
}

int64_t CheckpointFolder::stored_bytes() const {
  int64_t bytes = 0;
  for (const fs::path& path : newest_first()) bytes += static_cast<int64_t>(fs::file_size(path));
  return bytes;
}

Identity CheckpointFolder::newest_identity() const {
  for (const fs::path& path : newest_first()) {
    try {
      return CheckpointReader(path).record().identity;
    } catch (const std::exception&) {
      continue;  // open_newest_intact reports it
    }
  }
  return {};
}

std::unique_ptr<CheckpointReader> CheckpointFolder::open_newest_intact(
    const std::vector<AdapterTensor>& tensors, const std::function<void(const RunRecord&)>& accept) {
  for (const fs::path& path : newest_first()) {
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
      log("pptrain: warning: {} is damaged, and is passed over: {}", path.string(), error.what());
      damaged_.push_back(path);
    }
  }
  if (damaged_.empty()) return nullptr;
  refuse(
      "output_dir: every checkpoint in {} is damaged. Restore one from a copy, or choose another output_dir; "
      "lora.init_from starts there from an adapter",
      folder_.string());
}

void CheckpointFolder::set_damaged_aside() {
  for (const fs::path& path : std::exchange(damaged_, {})) rename_durably(path, path.string() + ".damaged");
}

void CheckpointFolder::remove_old() const {
  const std::vector<fs::path> paths = newest_first();
  for (size_t i = settings_.keep; i < paths.size(); ++i) fs::remove(paths[i]);
}

std::optional<std::string> CheckpointFolder::run(const std::string& line, const fs::path& checkpoint,
                                                 const std::function<bool()>& keep_waiting) const {
  if (line.empty()) return std::nullopt;
  std::vector variables{"PPTRAIN_CHECKPOINTS=" + fs::absolute(folder_).string()};
  if (!checkpoint.empty()) variables.push_back("PPTRAIN_CHECKPOINT=" + fs::absolute(checkpoint).string());
  const Stopwatch clock;
  return run_user_command(line, variables,
                          [&] { return keep_waiting() && clock.seconds() < 60 * settings_.command_minutes; });
}

void CheckpointFolder::fetch() const {
  note_progress("running checkpoint.fetch_command");
  const auto failure = run(settings_.fetch_command, {}, [] {
    note_progress();
    return true;
  });
  if (!failure) return;
  refuse(
      "checkpoint.fetch_command {}, so the run's newest checkpoint may be missing. Repair the command; it must also "
      "succeed when there is nothing to fetch yet, within checkpoint.command_minutes",
      *failure);
}

std::optional<std::string> CheckpointFolder::copy_away(const fs::path& checkpoint,
                                                       const std::function<bool()>& keep_waiting) const {
  const auto failure = run(settings_.copy_command, checkpoint, keep_waiting);
  if (!failure) return std::nullopt;
  return fmt::format("checkpoint.copy_command {}, so {} is only on this machine", *failure, checkpoint.string());
}

}  // namespace pptrain
