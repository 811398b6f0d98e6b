#include "pptrain/train/train.hpp"

#include "adapter_exchange.hpp"
#include "batches.hpp"
#include "output.hpp"
#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/diagnose/device.hpp"
#include "pptrain/train/optimizer.hpp"

namespace pptrain {
namespace {

/// Its members are built in the order in which a job should fail: what is quick to check comes before the weights.
class Trainer {
 public:
  Trainer(World& world, const Config& config)
      : world_(world),
        config_(config),
        output_(world.is_root() ? std::make_unique<Output>(config.output_dir) : nullptr),
        device_(open_device(world, config)),
        files_(open_model(config.model.path)),
        model_{read_model_spec(config_json_of(*files_)), {}, config.model.quantization},
        start_(world, config, model_.spec),
        batches_(world, config, *files_, model_.spec.vocabulary) {
    model_.adapter = start_.spec();
    require_same_model(world, *files_);
    if (output_) output_->require_room_for(adapter_tensors(model_.spec, model_.adapter));
  }

  void run() {
    load();
    const Course& course = batches_.course();
    if (output_) output_->start(course.steps);
    evaluate(0);
    if (output_) output_->show_progress();
    for (int64_t step = 1; step <= course.steps; ++step) {
      train_step(step);
      if (step % course.eval_every == 0 && step < course.steps) evaluate(step);
    }
    save();  // first, so that a failure in the evaluation cannot lose the result
    evaluate(course.steps);
    if (output_) output_->finish();
  }

 private:
  PlanRequest request() const { return {model_, batches_.course().workload, config_.hardware, device_.machines}; }

  void load() {
    make_plan(request());  // a job that cannot fit is refused before any weights are downloaded
    note_progress("opening the model's weights");
    ModelWeights weights(*files_);
    weights.check_all_used(model_.spec);
    if (world_.is_root()) model_.spec.stored_type = weights.stored_type(model_.spec);
    world_.broadcast(model_.spec.stored_type);
    layout_ = settle_plan(world_, request(), device_).layout;
    stage_.emplace(model_, layout_, world_.rank(), *device_.backend, *device_.transport).load(weights);
    note_progress("waiting for the other ranks to load");
    start_.write_to(*stage_, *device_.backend, layout_);
    world_.barrier();
  }

  std::vector<MicroBatch> share_of(const Examples& batch, int64_t step) const {
    return pack(batch, layout_, layout_.replica_of(world_.rank()),
                random_key(config_.train.seed, "dropout").with(step));
  }

  void train_step(int64_t step) {
    const Stopwatch clock;
    const Examples batch = batches_.for_step(step);
    const StageTotals own = stage_->train(share_of(batch, step), batch.targets());
    std::array totals{own.loss, own.gradient_squares};
    world_.sum(totals);
    const double loss = totals[0] / static_cast<double>(batch.targets());
    const double norm = std::sqrt(totals[1]);
    check_finite("loss", loss, step);
    check_finite("gradient norm", norm, step);
    const double rate = learning_rate_at(config_.optimizer, step, batches_.course().steps);
    stage_->update(adamw_step(config_.optimizer, step, rate, norm));
    if (output_) output_->record({step, loss, norm, rate, std::ssize(batch.tokens), clock.seconds()});
  }

  void evaluate(int64_t step) {
    if (batches_.course().eval_batches == 0) return;
    double loss = 0;
    int64_t targets = 0;
    for (int64_t index = 0; index < batches_.course().eval_batches; ++index) {
      const Examples batch = batches_.for_evaluation(index);
      loss += stage_->evaluate(share_of(batch, step)).loss;
      targets += batch.targets();
    }
    world_.sum({&loss, 1});
    check_finite("evaluation loss", loss, step);
    if (output_) output_->record_evaluation(step, loss / static_cast<double>(targets));
  }

  void save() {
    note_progress("saving the adapter");
    const auto gather = [&](const AdapterTensor& tensor) {
      return gather_tensor(world_, *stage_, *device_.backend, layout_, tensor);
    };
    if (output_) return write_adapter(output_->adapter_folder(), *files_, model_.spec, model_.adapter, gather);
    for (const AdapterTensor& tensor : adapter_tensors(model_.spec, model_.adapter)) gather(tensor);
  }

  static void check_finite(std::string_view what, double value, int64_t step) {
    if (std::isfinite(value)) return;
    fail("the {} at step {} is not finite ({}). {}", what, step, value,
         step > 1 ? "Lower optimizer.learning_rate" : "Check the weights of model.path and lora.init_from for NaN");
  }

  World& world_;
  const Config& config_;
  std::unique_ptr<Output> output_;
  Device device_;
  std::unique_ptr<ModelFiles> files_;
  ModelSetup model_;
  StartingAdapter start_;
  Batches batches_;
  Layout layout_;
  std::optional<Stage> stage_;
};

}  // namespace

void train(World& world, const Config& config) {
  Trainer trainer(world, config);
  world.guard([&] { trainer.run(); });
}

}  // namespace pptrain
