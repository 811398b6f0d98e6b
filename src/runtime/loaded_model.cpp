#include "pptrain/runtime/loaded_model.hpp"

#include "digested_weights.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {

LoadedModel::LoadedModel(World& world, const Config& config)
    : world_(world),
      config_(config),
      device_(open_device(world, config)),
      files_(std::make_unique<ExtendedFiles>(config.model.path)),
      setup_{quantized(read_model_spec(config_json_of(*files_)), config.model.quantization), {}},
      start_(world, config, setup_.spec) {
  setup_.adapter = start_.spec();
  require_same_model(world, *files_);
  if (world.is_root()) setup_.spec.vocabulary = files_->add_tokens(config, setup_.spec);
  world.broadcast(setup_.spec.vocabulary);
}

void LoadedModel::train_tokens(const std::set<int32_t>& tokens) {
  start_.train_tokens(tokens);
  setup_.adapter = start_.spec();
}

AdapterExchange LoadedModel::exchange() {
  AdapterExchange exchange{world_, *stage_, backend(), layout(), adapter_tensors(setup_.spec, setup_.adapter)};
  if (has_tied_rows()) exchange.tied_copy = token_rows_of(setup_.spec, setup_.adapter, TokenTable::head);
  return exchange;
}

PlanRequest LoadedModel::request(const Workload& workload) const {
  return {setup_, workload, config_.hardware, device_.machines, config_.model.precision, config_.model.int8_matmul};
}

Identity LoadedModel::load(PlanRequest request, const std::function<void(WeightSource&)>& inspect) {
  plan_ = make_plan(request);  // a job that cannot fit is refused before any weights are downloaded
  note_progress("opening the model's weights");
  ModelWeights weights(*files_, setup_.spec);
  weights.check_all_used();
  if (world_.is_root()) setup_.spec.stored_type = weights.stored_type();
  world_.broadcast(setup_.spec.stored_type);
  if (inspect) inspect(weights);
  request.model = setup_;
  plan_ = settle_plan(world_, request, device_);
  DigestedWeights digested(weights);
  stage_.emplace(setup_, layout(), world_.rank(), backend(), *device_.transport).load(digested);
  note_progress("waiting for the other ranks to load");
  return digested.gather(world_);
}

}  // namespace pptrain
