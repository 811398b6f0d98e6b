#include "pptrain/run/run_folder.hpp"

#include "page.hpp"
#include "pptrain/architecture/base_model.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {
namespace {

constexpr const char* resolved_config_name = "resolved_config.toml";
constexpr std::string_view resolved_config_start =
    "# The settings of this run. pptrain writes this file at each start, so edit only a copy.\n";

}  // namespace

StoredRun RunFolder::stored() const {
  StoredRun run;
  for (const auto* record : {&checkpoints_.fetched_record(), &checkpoints_.local_record()}) {
    if (*record) run = {(*record)->identity, std::max(run.steps, (*record)->progress.curve.steps)};
  }
  return run;
}

/// The backup must match even if the local run is further on, since the next copy would overwrite it.
void RunFolder::require_one_run() const {
  if (const auto& local = checkpoints_.local_record()) require_same_run(local->identity, identity_, config_);
  const auto& fetched = checkpoints_.fetched_record();
  if (const std::string changes = fetched ? changes_between(fetched->identity, identity_, config_) : "";
      !changes.empty()) {
    refuse(
        "checkpoint.fetch_command fetched a run that this job would change: {}. Undo the change to continue that run, "
        "or give both commands a remote folder of this run's own",
        changes);
  }
}

void RunFolder::require_this_run(const RunRecord& stored, int64_t steps) const {
  require_same_run(stored.identity, identity_, config_);
  const auto& local = checkpoints_.local_record();
  const char* source =
      local && local->progress.step >= stored.progress.step ? "" : " (checkpoint.fetch_command fetched it)";
  if (const bool had = !stored.int8_choice.empty(); config_.model.int8_matmul.value_or(had) != had) {
    refuse_other_run(config_, fmt::format("model.matmul was {}, and is now {}{}", had ? "int8" : "exact",
                                          had ? "exact" : "int8", source));
  }
  if (steps >= stored.progress.curve.steps) return;
  refuse_other_run(config_, fmt::format("it has {} steps, and {} now gives only {}{}", stored.progress.curve.steps,
                                        config_.train.steps ? "train.steps" : "train.epochs", steps, source));
}

/// A run that ended before its first checkpoint leaves only its metrics and its report, which may be overwritten.
void RunFolder::require_no_results() const {
  for (const char* name : adapter_folder_names) {
    if (!fs::exists(config_.output_dir / name)) continue;
    refuse(
        "output_dir: {} holds the adapter of an earlier run in {}/, but no checkpoint. Choose another folder, or move "
        "that one away",
        config_.output_dir.string(), name);
  }
  require_own_file(config_.output_dir / metrics_name, metrics_row_start);
  require_own_file(config_.output_dir / report_name, report_page_start);
}

Progress RunFolder::find_start(Identity identity, const ModelSetup& model, int64_t steps, bool evaluates) {
  identity_ = std::move(identity);
  const std::vector<AdapterTensor> tensors = adapter_tensors(model.spec, model.adapter);
  require_one_run();
  resumed_ =
      checkpoints_.open_newest_intact(tensors, [&](const RunRecord& stored) { require_this_run(stored, steps); });
  require_own_file(config_.output_dir / resolved_config_name, resolved_config_start);
  Progress progress;
  if (resumed_) {
    progress = resumed_->record().progress;
  } else {
    require_no_results();
    if (!config_.checkpoint.fetch_command.empty()) log("checkpoint.fetch_command brought no checkpoint: a new run");
  }
  if (progress.step < steps) require_room(tensors, evaluates);
  return progress;
}

void RunFolder::require_room(const std::vector<AdapterTensor>& tensors, bool evaluates) const {
  int64_t adapter_bytes = 0;
  for (const AdapterTensor& tensor : tensors)
    adapter_bytes += tensor.shape.rows * tensor.shape.columns * size_of(DType::f32);
  const int64_t best = evaluates ? 1 : 0;
  const int64_t checkpoint_bytes = (std::ssize(trained_parts) + best) * adapter_bytes;
  // A large `keep` may never be reached, so only what each save needs is required: the new one beside the kept ones.
  const int64_t peak = (std::min<int64_t>(config_.checkpoint.keep, 2) + 1) * checkpoint_bytes;
  const int64_t adapters = (resumed_ ? 1 : 2 + best) * adapter_bytes;  // including one that is being written
  const int64_t small_files = 32 * mebibyte;
  check_output_folder(config_.output_dir,
                      std::max(checkpoint_bytes, peak - checkpoints_.stored_bytes()) + adapters + small_files);
}

void RunFolder::add_identity(const Identity& more) {
  identity_.insert(more.begin(), more.end());
  require_one_run();
}

void RunFolder::open(FileTexts companions, const ModelSetup& model, int64_t steps, const std::string& settings) {
  claim_.confirm();
  checkpoints_.settle(resumed_);
  replace_file(config_.output_dir / resolved_config_name, std::string(resolved_config_start) + settings);
  companions[base_model_file] = base_model_text(base_model_in(resumed_ ? resumed_->record().identity : identity_));
  metrics_.emplace(config_.output_dir / metrics_name, resumed_ ? resumed_->record().metrics : "", steps,
                   log_prefix(config_));
  saver_.emplace(config_.output_dir, checkpoints_, adapter_tensors(model.spec, model.adapter), std::move(companions),
                 std::move(resumed_));
  since_saving_ = {};
}

void RunFolder::record(const StepResult& result) {
  claim_.confirm();
  metrics_->record(result);
}

bool RunFolder::save_is_due() {
  return !saver_->is_busy() && since_saving_.seconds() >= 60 * config_.checkpoint.every_minutes;
}

void RunFolder::begin_saving(RunRecord record, bool keep_old) {
  claim_.confirm();
  record.identity = identity_;
  record.metrics = metrics_->rows();
  saver_->begin(std::move(record), keep_old);
  since_saving_ = {};
}

void RunFolder::close(RunState state, const std::string& alert) {
  saver_->wait_for_disk();
  metrics_->finish();
  metrics_->show_end(state, alert);
  saver_->finish();
}

}  // namespace pptrain
