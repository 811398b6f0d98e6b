#pragma once

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/runtime/adapter_exchange.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

/// The model, spread over the ranks. All ranks make each call. The constructor runs the quick checks.
class LoadedModel {
 public:
  LoadedModel(World& world, const Config& config);

  ModelFiles& files() const { return *files_; }
  const ModelSetup& setup() const { return setup_; }
  const StartingAdapter& starting_adapter() const { return start_; }
  PlanRequest request(const Workload& workload) const;

  /// Plans, and reads the frozen weights. Returns their digests. `inspect` sees the weights before that.
  Identity load(PlanRequest request, const std::function<void(WeightSource&)>& inspect = nullptr);

  // These are valid only after `load`.
  const Plan& plan() const { return plan_; }
  const Layout& layout() const { return plan_.layout; }
  Stage& stage() { return *stage_; }
  Backend& backend() const { return *device_.backend; }
  int replica() const { return layout().replica_of(world_.rank()); }
  AdapterExchange exchange() {
    return {world_, *stage_, backend(), layout(), adapter_tensors(setup_.spec, setup_.adapter)};
  }

 private:
  World& world_;
  const Config& config_;
  Device device_;
  std::unique_ptr<ModelFiles> files_;
  ModelSetup setup_;
  StartingAdapter start_;
  Plan plan_;
  std::optional<Stage> stage_;
};

}  // namespace pptrain
