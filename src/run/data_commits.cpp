#include "pptrain/run/data_commits.hpp"

#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

DataIdentity stored_data_commits(const Config& config) {
  const std::optional<RunRecord> record = newest_record_in(config.output_dir / "checkpoints");
  DataIdentity commits = record ? record->identity : DataIdentity();
  std::erase_if(commits, [](const auto& entry) { return !entry.first.ends_with(hub_commit_suffix); });
  return commits;
}

}  // namespace pptrain
