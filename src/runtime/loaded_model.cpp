#include "pptrain/runtime/loaded_model.hpp"

#include "digested_weights.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

std::string tokenizer_text(ModelFiles& files) {
  const std::optional<fs::path> file = files.find("tokenizer.json");
  return file ? read_file(*file) : "";
}

}  // namespace

LoadedModel::Shared::Shared(World& world, const Config& config)
    : device(open_device(world, config)), files(std::make_unique<ExtendedFiles>(config.model.path)) {}

LoadedModel::LoadedModel(World& world, const Config& config, std::shared_ptr<Shared> shared)
    : world_(world),
      config_(config),
      shared_(std::move(shared)),
      index_(shared_->users.size()),
      setup_{quantized(read_model_spec(config_json_of(files())), config.model.quantization), {}},
      start_(world, config, setup_.spec) {
  setup_.adapter = start_.spec();
  shared_->users.push_back(this);
}

LoadedModel::LoadedModel(World& world, const Config& config)
    : LoadedModel(world, config, std::make_shared<Shared>(world, config)) {
  require_same_model(world, files());
  if (world.is_root()) setup_.spec.vocabulary = files().add_tokens(config, setup_.spec);
  world.broadcast(setup_.spec.vocabulary);
}

LoadedModel::LoadedModel(const Config& config, const LoadedModel& first)
    : LoadedModel(first.world_, config, first.shared_) {
  if (world_.is_root() && config.lora.init_from != first.config_.lora.init_from) {
    ExtendedFiles own(config.model.path);
    if (own.add_tokens(config, setup_.spec) != first.setup_.spec.vocabulary ||
        own.new_tokens() != files().new_tokens() || tokenizer_text(own) != tokenizer_text(files())) {
      refuse(
          "the runs {} and {} get different tokens from their lora.init_from, and a sweep has one tokenizer. Train "
          "them "
          "in separate jobs",
          first.config_.name, config.name);
    }
  }
  setup_.spec.vocabulary = first.setup_.spec.vocabulary;
}

ModelSetup LoadedModel::with_all_adapters() const {
  ModelSetup all = setup_;
  if (config_.name.empty()) return all;
  for (const LoadedModel* user : shared_->users) all.add_to_sweep(user->setup_.adapter);
  return all;
}

void LoadedModel::train_tokens(const std::set<int32_t>& tokens) {
  start_.train_tokens(tokens);
  setup_.adapter = start_.spec();
}

AdapterExchange LoadedModel::exchange() {
  AdapterExchange exchange{world_, stage(), backend(), layout(), adapter_tensors(setup_.spec, setup_.adapter),
                           {},     index_};
  if (has_tied_rows()) exchange.tied_copy = token_rows_of(setup_.spec, setup_.adapter, TokenTable::head);
  return exchange;
}

PlanRequest LoadedModel::request(const Workload& workload) const {
  return {with_all_adapters(),      workload, config_.hardware, shared_->device.machines, config_.model.precision,
          config_.model.int8_matmul};
}

Identity LoadedModel::load(PlanRequest request, const std::function<void(WeightSource&)>& inspect) {
  shared_->plan = make_plan(request);  // a job that cannot fit is refused before any weights are downloaded
  note_progress("opening the model's weights");
  ModelWeights weights(files(), setup_.spec);
  weights.check_all_used();
  if (world_.is_root()) setup_.spec.stored_type = weights.stored_type();
  world_.broadcast(setup_.spec.stored_type);
  for (LoadedModel* user : shared_->users) user->setup_.spec.stored_type = setup_.spec.stored_type;
  if (inspect) inspect(weights);
  request.model = with_all_adapters();
  shared_->plan = settle_plan(world_, request, shared_->device);
  DigestedWeights digested(weights);
  shared_->stage.emplace(request.model, layout(), world_.rank(), backend(), *shared_->device.transport).load(digested);
  note_progress("waiting for the other ranks to load");
  return digested.gather(world_);
}

}  // namespace pptrain
