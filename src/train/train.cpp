#include "pptrain/train/train.hpp"

#include <numeric>

#include "adapter_exchange.hpp"
#include "batches.hpp"
#include "eight_bit_choice.hpp"
#include "identity.hpp"
#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/stop.hpp"
#include "pptrain/diagnose/device.hpp"
#include "pptrain/train/optimizer.hpp"
#include "run_folder.hpp"
#include "untrained_tokens.hpp"

namespace pptrain {
namespace {

/// Its members are built in the order in which a job should fail: what is quick to check comes before the weights.
class Trainer {
 public:
  Trainer(World& world, const Config& config)
      : world_(world),
        config_(config),
        folder_(world.is_root() ? std::make_unique<RunFolder>(config) : nullptr),
        device_(open_device(world, config)),
        files_(open_model(config.model.path)),
        model_{read_model_spec(config_json_of(*files_)), {}, config.model.quantization},
        start_(world, config, model_.spec),
        batches_(world, config, *files_, model_.spec.vocabulary) {
    model_.adapter = start_.spec();
    require_same_model(world, *files_);
  }

  void run() {
    resume();
    while (!stopping_) {
      const bool improved = evaluation_is_due() && evaluate();
      if (stopping_ || is_finished()) break;
      if (improved || save_is_due()) save();
      train_step();
    }
    if (unsaved_) save();
    if (folder_) close();
  }

 private:
  const Course& course() const { return batches_.course(); }
  PlanRequest request() const {
    const auto eight_bit = progress_.step > 0 ? std::optional(!in_8_bits_.empty()) : config_.model.eight_bit;
    return {model_, course().workload, config_.hardware, device_.machines, config_.model.precision, eight_bit};
  }
  AdapterExchange exchange() const {
    return {world_, *stage_, *device_.backend, layout_, adapter_tensors(model_.spec, model_.adapter)};
  }

  bool evaluation_is_due() const {
    return course().eval_batches > 0 && progress_.evaluated_step < progress_.step &&
           (progress_.step % course().eval_every == 0 || progress_.step == course().steps);
  }
  bool is_finished() const { return progress_.step == course().steps && !evaluation_is_due(); }
  bool save_is_due() const {
    const std::optional<int64_t> every = config_.checkpoint.every_steps;
    return unsaved_ && (due_by_clock_ || (every && progress_.step % *every == 0));
  }

  /// From the newest checkpoint, or else from step 0.
  void resume() {
    bool same_revision = false;
    if (folder_) {
      Identity identity = identity_of(config_, *files_, model_);
      identity.merge(start_.identity());
      identity.merge(Identity(batches_.identity()));
      progress_ = folder_->find_start(identity, model_, course().steps, course().eval_batches > 0);
      if (folder_->resumed()) in_8_bits_ = folder_->resumed()->record().in_8_bits;
      same_revision = folder_->resumed() && shares_revision(folder_->resumed()->record().identity, identity);
    }
    world_.broadcast(progress_);
    world_.broadcast(in_8_bits_);
    world_.broadcast(same_revision);
    // Without a revision, only reading the weights shows that a finished run is this one.
    if (!is_finished() || !same_revision) load();
    if (!is_finished()) fill_adapter();
    if (!is_finished() && layout_.eight_bit) choose_8_bit_products();
    note_progress("waiting for the other ranks to load");
    world_.barrier();
    take_charge_of_stopping();
    if (!folder_) return;
    if (is_finished()) {
      log("This run is already finished, after {} steps", progress_.step);
    } else if (progress_.step > 0) {
      log("Resuming after step {}, from {}", progress_.step, folder_->resumed()->path().string());
    }
    folder_->open(*files_, batches_.dataset().own_template(), model_, course().steps);
  }

  void load() {
    make_plan(request());  // a job that cannot fit is refused before any weights are downloaded
    note_progress("opening the model's weights");
    ModelWeights weights(*files_);
    weights.check_all_used(model_.spec);
    if (world_.is_root()) model_.spec.stored_type = weights.stored_type(model_.spec);
    world_.broadcast(model_.spec.stored_type);
    layout_ = settle_plan(world_, request(), device_).layout;
    DigestedWeights digested(weights);
    stage_.emplace(model_, layout_, world_.rank(), *device_.backend, *device_.transport).load(digested);
    if (world_.is_root()) warn_of_untrained_tokens(batches_.dataset(), weights, model_.spec);
    note_progress("waiting for the other ranks to load");
    const Identity tensors = digested.gather(world_);
    if (folder_) folder_->add_identity(tensors);
  }

  void fill_adapter() {
    note_progress("loading the adapter");
    if (progress_.step == 0) return start_.write_to(exchange());
    for (const StatePart part : trained_parts) {
      exchange().scatter(part,
                         [&](const AdapterTensor& tensor) { return folder_->resumed()->read(part, tensor.shape); });
    }
  }

  void choose_8_bit_products() {
    if (in_8_bits_.empty()) {
      const Examples sample = calibration_examples(batches_.for_step(1), course().workload.longest_example);
      Layout in_one_piece = layout_;  // so that every layout measures the same
      in_one_piece.replicas = in_one_piece.chunks = 1;
      in_one_piece.micro_batch_tokens = layout_.token_capacity;
      const auto micro_batches = pack(sample, in_one_piece, layout_.replica_of(world_.rank()), {});
      in_8_bits_ = choose_products(world_, stage_->measure_8_bit_errors(micro_batches, 16), model_);
    }
    stage_->choose_8_bit_products(in_8_bits_);
    int8_share_ = share_in_8_bits(model_, in_8_bits_);
  }

  std::vector<MicroBatch> share_of(const Examples& batch, int64_t step) const {
    return pack(batch, layout_, layout_.replica_of(world_.rank()),
                random_key(config_.train.seed, "dropout").with(step));
  }

  /// Adds up the ranks' totals. With them travels all else that the ranks must decide alike.
  StageTotals agree_on(const StageTotals& own) {
    std::array<double, 5> sums{own.loss, own.gradient_squares, own.abandoned ? 1.0 : 0.0, stop_requested() ? 1.0 : 0.0,
                               folder_ && folder_->save_is_due() ? 1.0 : 0.0};
    world_.sum(sums);
    stopping_ = sums[3] > 0;
    due_by_clock_ = sums[4] > 0;
    return {sums[0], sums[1], sums[2] > 0};
  }

  void train_step() {
    const int64_t step = progress_.step + 1;
    if (folder_) folder_->metrics().show_progress(progress_.step);
    const Stopwatch clock;
    const Examples batch = batches_.for_step(step);
    const auto targets = static_cast<double>(batch.targets());
    const bool scaled = layout_.precision == DType::f16;
    const double weight = scaled ? progress_.loss_scale.factor : 1 / targets;
    const StageTotals totals = agree_on(stage_->train(share_of(batch, step), static_cast<float>(weight)));
    if (totals.abandoned) return;
    const double loss = totals.loss / targets;
    const double unit = scaled ? 1 / (weight * targets) : 1;
    const double norm = std::sqrt(totals.gradient_squares) * unit;
    // The step then runs again, so that an overflow costs no data.
    if (scaled && std::isfinite(loss) && !std::isfinite(norm) && lower(progress_.loss_scale))
      return stage_->discard_gradient();
    if (scaled) note_steady(progress_.loss_scale);
    check_finite("loss", loss, step);
    check_finite("gradient norm", norm, step);
    const double rate = learning_rate_at(config_.optimizer, progress_.curve, step);
    stage_->update(adamw_step(config_.optimizer, step, rate, norm, unit));
    progress_.step = step;
    progress_.examples += batch.size();
    unsaved_ = true;
    if (folder_) folder_->record({step, loss, norm, rate, std::ssize(batch.tokens), clock.seconds(), int8_share_});
  }

  /// True if this is the best adapter so far.
  bool evaluate() {
    const int64_t step = progress_.step;
    std::vector<double> batch_losses;
    int64_t targets = 0;
    for (int64_t index = 0; index < course().eval_batches; ++index) {
      const Examples batch = batches_.for_evaluation(index);
      const StageTotals totals = agree_on(stage_->evaluate(share_of(batch, step)));
      if (totals.abandoned) return false;
      batch_losses.push_back(totals.loss);
      targets += batch.targets();
    }
    const double loss = std::accumulate(batch_losses.begin(), batch_losses.end(), 0.0) / static_cast<double>(targets);
    check_finite("evaluation loss", loss, step);
    if (folder_) folder_->metrics().record_evaluation(step, loss, batches_.losses_by_set(batch_losses));
    progress_.evaluated_step = step;
    unsaved_ = step > 0;
    if (step == 0 || (progress_.best_step > 0 && loss >= progress_.best_loss)) return false;
    progress_.best_step = step;
    progress_.best_loss = loss;
    return true;
  }

  void save() {
    if (folder_) folder_->begin_saving(progress_, in_8_bits_);
    note_progress("saving a checkpoint");
    for (const StatePart part : trained_parts) {
      exchange().gather(part, [&](std::vector<float> values) { folder_->saver().add(std::move(values)); });
    }
    unsaved_ = false;
  }

  void close() {
    folder_->close();
    folder_.reset();
    if (is_finished()) return log("The adapter is in {}", (config_.output_dir / "adapter").string());
    if (progress_.step == 0) throw Stopped(std::string(nothing_to_save));
    throw Stopped(fmt::format("step {} of {} is saved. The same command continues", progress_.step, course().steps));
  }

  /// Only rank 0 fails, once the checkpoint that it may still be writing is safe.
  void check_finite(std::string_view what, double value, int64_t step) {
    if (std::isfinite(value)) return;
    if (!folder_) return world_.barrier();
    folder_->saver().wait();
    fail("the {} at step {} is not finite ({}). {}{}", what, step, value,
         progress_.step > 0 ? "Lower optimizer.learning_rate, in a new output_dir"
                            : "Check the weights of model.path and lora.init_from for NaN",
         layout_.precision == DType::f16 ? ". Some models, such as Gemma 3, overflow in fp16 and need bf16" : "");
  }

  World& world_;
  const Config& config_;
  std::unique_ptr<RunFolder> folder_;
  Device device_;
  std::unique_ptr<ModelFiles> files_;
  ModelSetup model_;
  StartingAdapter start_;
  Batches batches_;
  Layout layout_;
  std::optional<Stage> stage_;
  Progress progress_;
  std::vector<uint8_t> in_8_bits_;
  std::optional<double> int8_share_;
  bool unsaved_ = false;
  bool due_by_clock_ = false;
  bool stopping_ = false;
};

}  // namespace

void train(World& world, const Config& config) {
  Trainer trainer(world, config);
  world.guard([&] {
    trainer.run();
    note_progress("waiting for rank 0 to finish saving");
    world.barrier();
  });
}

}  // namespace pptrain
