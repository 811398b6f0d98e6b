#pragma once

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/runtime/adapter_exchange.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/text/extended_files.hpp"

namespace pptrain {

/// The model, spread over the ranks. All ranks make each call. The constructor runs the quick checks.
class LoadedModel {
 public:
  LoadedModel(World& world, const Config& config);

  /// Only rank 0's have the added tokens.
  ExtendedFiles& files() const { return *files_; }
  const ModelSetup& setup() const { return setup_; }
  const StartingAdapter& starting_adapter() const { return start_; }
  PlanRequest request(const Workload& workload) const;
  /// As in StartingAdapter. The tokens may change until `load` has called `inspect`.
  void train_tokens(const std::set<int32_t>& tokens);
  void start_rows_at(TokenTable table, std::vector<float> values) { start_.start_rows_at(table, std::move(values)); }

  /// Plans, and reads the frozen weights. Returns their digests. `inspect` sees the weights before that, under a
  /// provisional layout.
  Identity load(PlanRequest request, const std::function<void(WeightSource&)>& inspect = nullptr);

  // These are valid only after `load`.
  const Plan& plan() const { return plan_; }
  const Layout& layout() const { return plan_.layout; }
  Stage& stage() { return *stage_; }
  Backend& backend() const { return *device_.backend; }
  int replica() const { return layout().replica_of(world_.rank()); }
  AdapterExchange exchange();
  /// After the passes of a step. Returns this rank's share of a correction to the gradient's squares.
  double sum_tied_gradients() { return has_tied_rows() ? exchange().sum_tied_gradients() : 0; }

 private:
  bool has_tied_rows() const { return setup_.spec.tied_embeddings && setup_.adapter.has_tokens(); }

  World& world_;
  const Config& config_;
  Device device_;
  std::unique_ptr<ExtendedFiles> files_;
  ModelSetup setup_;
  StartingAdapter start_;
  Plan plan_;
  std::optional<Stage> stage_;
};

}  // namespace pptrain
