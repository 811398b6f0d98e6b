#include "run_folder.hpp"

#include "identity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/diagnose/device.hpp"
#include "pptrain/train/optimizer.hpp"

namespace pptrain {

std::optional<std::string> RunFolder::first_date() const {
  const Identity stored = checkpoints_.newest_identity();
  const auto found = stored.find(template_date_key);
  return found == stored.end() ? std::nullopt : std::optional(found->second);
}

Progress RunFolder::find_start(Identity identity, const ModelSetup& model, int64_t steps, bool evaluates) {
  identity_ = std::move(identity);
  const std::vector<AdapterTensor> tensors = adapter_tensors(model.spec, model.adapter);

  resumed_ = checkpoints_.open_newest_intact(tensors, [&](const RunRecord& stored) {
    require_same_run(stored.identity, identity_, config_);
    if (const bool had = !stored.in_8_bits.empty(); config_.model.eight_bit.value_or(had) != had) {
      refuse_other_run(config_,
                       had ? "model.matmul was int8, and is now exact" : "model.matmul was exact, and is now int8");
    }
    if (steps >= stored.progress.curve.steps) return;
    refuse_other_run(config_, fmt::format("it has {} steps, and {} now gives only {}", stored.progress.curve.steps,
                                          config_.train.steps ? "train.steps" : "train.epochs", steps));
  });
  Progress progress;
  if (resumed_) {
    progress = resumed_->record().progress;
    progress.curve = lengthened(config_.optimizer, progress.curve, progress.step, steps);
  } else if (fs::exists(config_.output_dir / "adapter")) {
    refuse(
        "output_dir: {} holds the adapter of an earlier run, but no checkpoint. Choose another folder, or move that "
        "one away",
        config_.output_dir.string());
  } else {
    progress.curve = new_curve(config_.optimizer, steps);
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
  const int64_t adapters = resumed_ ? 0 : (1 + best) * adapter_bytes;
  const int64_t small_files = 32 * mebibyte;
  check_output_folder(config_.output_dir,
                      std::max(checkpoint_bytes, peak - checkpoints_.stored_bytes()) + adapters + small_files);
}

void RunFolder::add_identity(const Identity& more) {
  identity_.insert(more.begin(), more.end());
  if (resumed_) require_same_run(resumed_->record().identity, identity_, config_);
}

void RunFolder::open(ModelFiles& files, std::optional<std::string> chat_template, const ModelSetup& model,
                     int64_t steps) {
  claim_.confirm();
  checkpoints_.set_damaged_aside();
  metrics_.emplace(config_.output_dir / "metrics.jsonl", resumed_ ? resumed_->record().metrics : "", steps);
  saver_.emplace(config_.output_dir, checkpoints_, files, std::move(chat_template), model, std::move(resumed_));
  since_saving_ = {};
}

void RunFolder::record(const StepResult& result) {
  claim_.confirm();
  metrics_->record(result);
}

bool RunFolder::save_is_due() {
  return !saver_->is_busy() && since_saving_.seconds() >= 60 * config_.checkpoint.every_minutes;
}

void RunFolder::begin_saving(const Progress& progress, const std::vector<uint8_t>& in_8_bits) {
  claim_.confirm();
  saver_->begin({progress, identity_, metrics_->rows(), in_8_bits});
  since_saving_ = {};
}

void RunFolder::close() {
  saver_->finish();
  metrics_->finish();
}

}  // namespace pptrain
