#pragma once

#include "pptrain/plan/cost_model.hpp"

namespace pptrain {

/// A stage's cost is its seconds if it fits, and otherwise this and the bytes that it lacks.
inline constexpr double does_not_fit = 1e15;

struct PricedChoice {
  StageChoice choice;
  double cost;
};

/// Which of a stage's layers get their weights from the host.
enum class Streaming : uint8_t { none, as_needed, all };

/// What a rank may take from its host.
struct HostBudget {
  int64_t bytes;
  Streaming streaming;
};

/// What a stage may use.
struct Budget {
  int64_t device_bytes;
  HostBudget host;
};

/// The first way to run these ranges that fits, from the fastest to the most frugal, or else the one that lacks least.
PricedChoice best_choice(const CostModel& model, const std::vector<LayerRange>& ranges, const Budget& budget);

}  // namespace pptrain
