#pragma once

#include "pptrain/config/config.hpp"
#include "pptrain/model/setup.hpp"

namespace pptrain {

/// What the planner must know about the data.
struct Workload {
  int64_t longest_example = 0;
  int64_t step_tokens = 0;
};

struct Machines {
  DeviceKind device = DeviceKind::cpu;
  std::vector<int64_t> capacities;  ///< the device memory of each rank
};

struct StagePlan {
  int layers = 0;
  int recomputed = 0;
  int64_t peak_bytes = 0;  ///< the arena, and the device's reserve
  int64_t capacity_bytes = 0;
};

struct Plan {
  Layout layout;
  std::vector<StagePlan> stages;

  std::string describe() const;
};

/// The adapter that [lora] describes, apart from init_from.
AdapterSpec configured_adapter(const LoraSettings& settings, const ModelSpec& model);

/// A pure function, so that all ranks reach the same plan. Refuses a job that the device cannot run or hold.
Plan make_plan(const ModelSetup& model, const Workload& workload, const HardwareSettings& settings,
               const Machines& machines);

}  // namespace pptrain
