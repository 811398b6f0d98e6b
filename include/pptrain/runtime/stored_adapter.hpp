#pragma once

#include "pptrain/architecture/base_model.hpp"
#include "pptrain/config/adapter_choice.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

/// Runs an adapter from a folder on a job's model. All ranks make each call.
class StoredAdapter {
 public:
  StoredAdapter(Config job, const World& world, const AdapterChoice& adapter);

  /// The job's config, changed so that its model starts from the adapter.
  const Config& config() const { return config_; }
  /// Refuses weights that the adapter was not trained on.
  void load(LoadedModel& model, const PlanRequest& request) const;

 private:
  Config config_;
  BaseModel base_;  ///< on rank 0
};

}  // namespace pptrain
