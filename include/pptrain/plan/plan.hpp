#pragma once

#include "pptrain/backend/arena.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/model/cost.hpp"
#include "pptrain/model/model_setup.hpp"
#include "pptrain/plan/machines.hpp"

namespace pptrain {

/// What the planner must know about the data.
struct Workload {
  int64_t longest_example = 0;
  int64_t mean_example = 0;
  int64_t step_tokens = 0;
  double target_share = 1;  ///< of the tokens; only these pass the head
};

struct Dataset;
Workload workload_of(const Dataset& data, int64_t step_tokens, int64_t max_length);

/// Everything that a plan follows from, so that all ranks reach the same one.
struct PlanRequest {
  ModelSetup model;
  Workload workload;
  HardwareSettings settings;
  Machines machines;
  std::optional<DType> precision{};   ///< model.precision
  std::optional<bool> int8_matmul{};  ///< model.matmul
  CacheSize cache{};                  ///< for generation, of all replicas together
  std::optional<bool> int8_head{};    ///< of a run that has begun. It is kept as long as the job fits.
};

/// What the cost model expects of cards that it knows.
struct Estimate {
  double tokens_per_second = 0;
  int64_t steps = 0;   ///< of the whole run; 0 if the data is not at hand
  double seconds = 0;  ///< for those steps
};

struct StagePlan {
  BytesByPurpose by_purpose{};
  int64_t arena_bytes = 0;
  int64_t peak_bytes = 0;  ///< the arena, and the device's reserve
  int64_t capacity_bytes = 0;
  int64_t host_bytes = 0;
  int64_t streamed_bytes = 0;  ///< the part of `host_bytes` that is frozen weights
  double seconds = 0;          ///< for one micro-batch, on the cost model
};

/// What the cost model expects of streamed weights.
struct StreamingEstimate {
  int64_t link_rate = 0;   ///< in bytes a second
  double speed_share = 1;  ///< of the same layout with all weights on the cards
};

struct Plan {
  Layout layout;
  std::vector<StagePlan> stages;
  bool fits = false;        ///< if not, it is the most frugal
  bool lacks_host = false;  ///< it would fit, but for the hosts' memory
  double step_seconds = 0;  ///< on the cost model
  double idle_share = 0;    ///< on the cost model
  StreamingEstimate streaming{};
  double stagger = 0;  ///< for a SweepSchedule

  std::string summary() const;
  /// With `tokens_per_second`, it prints the estimates too.
  std::string table(const std::optional<Estimate>& estimate) const;
  std::string json(const std::optional<Estimate>& estimate, const std::vector<std::string>& remedies) const;
};

/// The adapter that [lora] describes, apart from init_from.
AdapterSpec configured_adapter(const LoraSettings& settings, const ModelSpec& model);
/// The adapter of lora.init_from, with what the config may change in it.
AdapterSpec inherited_adapter(AdapterSpec stored, const AdapterSpec& configured, const Config& config);

/// For a micro-batch of `tokens`.
CostBasis cost_basis(const Layout& layout, const MemoryOptions& options, int64_t tokens, const Workload& workload);

/// The fastest layout that fits. Refuses a model or settings that no amount of memory would suit.
Plan find_plan(const PlanRequest& request);
/// The nearest changes that would each make a job fit.
std::vector<std::string> remedies_for(const PlanRequest& request);
[[noreturn]] void refuse_plan(const Plan& plan, const std::vector<std::string>& remedies);
/// Refuses a job that does not fit.
Plan make_plan(const PlanRequest& request);

}  // namespace pptrain
