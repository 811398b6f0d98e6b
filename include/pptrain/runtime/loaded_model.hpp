#pragma once

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/runtime/adapter_exchange.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/text/extended_files.hpp"

namespace pptrain {

/// The model, spread over the ranks, with one adapter. All ranks make each call. The constructors run the quick checks.
class LoadedModel {
 public:
  LoadedModel(World& world, const Config& config);
  /// Another adapter of a sweep. It shares the device, the files, the plan and the stage with `first`.
  LoadedModel(const Config& config, const LoadedModel& first);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;

  /// Only rank 0's have the added tokens.
  ExtendedFiles& files() const { return *shared_->files; }
  const ModelSetup& setup() const { return setup_; }
  const StartingAdapter& starting_adapter() const { return start_; }
  /// Its place among the stage's adapters.
  size_t index() const { return index_; }
  /// For all adapters of a sweep, as is `load`.
  PlanRequest request(const Workload& workload) const;
  /// As in StartingAdapter. The tokens may change until `load` has called `inspect`.
  void train_tokens(const std::set<int32_t>& tokens);
  void start_rows_at(TokenTable table, std::vector<float> values) { start_.start_rows_at(table, std::move(values)); }

  /// Plans, and reads the frozen weights. Returns their digests. `inspect` sees the weights before that, under a
  /// provisional layout.
  Identity load(PlanRequest request, const std::function<void(WeightSource&)>& inspect = nullptr);

  // These are valid only after `load`.
  const Plan& plan() const { return shared_->plan; }
  const Layout& layout() const { return plan().layout; }
  Stage& stage() { return *shared_->stage; }
  const Adapter& adapter() const { return shared_->stage->adapter(index_); }
  Backend& backend() const { return *shared_->device.backend; }
  int replica() const { return layout().replica_of(world_.rank()); }
  AdapterExchange exchange();
  /// After the passes of a step. Returns this rank's share of a correction to the gradient's squares.
  double sum_tied_gradients() { return has_tied_rows() ? exchange().sum_tied_gradients() : 0; }

 private:
  struct Shared {
    Shared(World& world, const Config& config);

    Device device;
    std::unique_ptr<ExtendedFiles> files;
    std::vector<LoadedModel*> users;
    Plan plan;
    std::optional<Stage> stage;
  };
  LoadedModel(World& world, const Config& config, std::shared_ptr<Shared> shared);
  ModelSetup with_all_adapters() const;
  bool has_tied_rows() const { return setup_.spec.tied_embeddings && setup_.adapter.has_tokens(); }

  World& world_;
  const Config& config_;
  std::shared_ptr<Shared> shared_;
  size_t index_;
  ModelSetup setup_;
  StartingAdapter start_;
};

}  // namespace pptrain
