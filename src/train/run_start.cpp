// From a run's newest checkpoint, or else from step 0, to its first step.

#include "adapter_companions.hpp"
#include "int8_calibration.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/run/identity.hpp"
#include "pptrain/train/optimizer.hpp"
#include "run.hpp"
#include "settled_config.hpp"

namespace pptrain {

Run::Run(World& world, const Config& config, std::unique_ptr<RunFolder> folder, LoadedModel& model, const Run* earlier)
    : world_(world),
      config_(config),
      folder_(std::move(folder)),
      model_(model),
      batches_(world, config, model.files(), model.setup().spec.vocabulary, folder_ ? folder_->stored() : StoredRun(),
               DataUse::training, earlier ? &earlier->batches_ : nullptr),
      tokens_(world, config, model, folder_ ? folder_->stored().identity : Identity(), shape().pairs),
      objective_(world, config, model, batches_),
      optimizer_(config.optimizer) {
  optimizer_.learning_rate = shape().learning_rate;
  if (folder_) find_start();
  world_.broadcast(progress_);
  world_.broadcast(int8_choice_);
  world_.broadcast(objective_.reference_losses());
  world_.broadcast(same_revision_);
  world_.broadcast(start_is_reference_);
}

void Run::find_start() {
  constexpr const char* reference_key = "DPO's reference";
  Identity identity = identity_of(batches_.settled_config(), model_.files(), model_.setup());
  identity.merge(model_.starting_adapter().identity());
  identity.merge(tokens_.identity());
  identity.merge(Identity(batches_.identity()));
  if (const auto& date = batches_.dataset().template_date) identity[template_date_key] = *date;
  const Identity stored = folder_->stored().identity;  // a run keeps the reference that it began with
  start_is_reference_ =
      shape().pairs && starts_from_reference(config_) && (stored.empty() || stored.contains(reference_key));
  if (start_is_reference_) identity[reference_key] = "lora.init_from";
  usage_.emplace(batches_.dataset(), model_.files(), model_.setup().spec.vocabulary);
  progress_ = folder_->find_start(identity, model_.setup(), shape().steps, shape().eval_batches > 0);
  if (!folder_->resumed()) {
    progress_.curve = new_curve(optimizer_, shape().steps);
    return;
  }
  const RunRecord& record = folder_->resumed()->record();
  progress_.curve = lengthened(optimizer_, progress_.curve, progress_.step, shape().steps);
  int8_choice_ = record.int8_choice;
  objective_.reference_losses() = record.reference_losses;
  same_revision_ = shares_revision(record.identity, identity);
}

void Run::keep_arithmetic(PlanRequest& request) const {
  if (progress_.step == 0) return;
  request.int8_matmul = request.int8_matmul == true || !int8_choice_.empty();
  request.int8_head = request.int8_head == true || has_int8_head(request.model.spec.tensors, int8_choice_);
}

void Run::fill_adapter(const Identity& tensors) {
  if (folder_) {
    folder_->add_identity(tensors);
    folder_->add_identity(tokens_.identity());
  }
  if (is_finished()) return;
  note_progress("loading the adapter");
  if (progress_.step == 0 || start_is_reference_) model_.starting_adapter().write_to(model_.exchange());
  if (start_is_reference_) objective_.freeze_reference();
  if (progress_.step > 0) {
    for (const StatePart part : trained_parts) {
      model_.exchange().scatter(
          part, [&](const AdapterTensor& tensor) { return folder_->resumed()->read(part, tensor.shape); });
    }
    model_.stage().refresh_adapter(index());
  } else if (model_.layout().int8_matmul) {
    int8_choice_ = choose_int8_matmuls(world_, model_, batches_.for_step(1), shape().workload.longest_example);
  }
  if (!int8_choice_.empty()) int8_share_ = int8_share_of(model_.setup().spec.tensors, int8_choice_);
}

std::shared_ptr<Watching> Run::open_folder() {
  if (!folder_) return nullptr;
  if (is_finished()) {
    log("{}This run is already finished, after {} steps", log_prefix(config_), progress_.step);
  } else if (progress_.step > 0) {
    log("{}Resuming after step {}, from {}", log_prefix(config_), progress_.step,
        (config_.output_dir / "checkpoints" / checkpoint_name(progress_.step)).string());
  }
  const std::string settings =
      settings_text(batches_.settled_config(), model_.setup().adapter, shape(), progress_.curve);
  folder_->open(adapter_companions(model_.files(), model_.setup(), batches_.dataset(), *usage_), model_.setup(),
                shape().steps, settings);
  if (is_finished() && Watching::shows_finished(config_.output_dir)) return nullptr;
  const std::string split = is_finished() ? "" : "\n" + model_.plan().summary();
  return folder_->metrics().watch({config_.output_dir, config_.model.path + split, shape().steps, settings});
}

}  // namespace pptrain
