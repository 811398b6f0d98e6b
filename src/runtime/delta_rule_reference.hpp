#pragma once

#include "pptrain/backend/delta_rule.hpp"
#include "trial.hpp"

namespace pptrain {

/// As in DeltaRule and its weights.
struct DeltaRuleProblem {
  DeltaRuleShape shape;
  std::vector<int32_t> positions;
  Matrix convolution;
  Matrix decay_log;
  Matrix decay_bias;
  Matrix head_norm;
  float epsilon;
  Matrix qkvz;
  Matrix gates;
  Matrix output_gradient;
};

struct DeltaRuleSolution {
  Matrix output;
  Matrix qkvz_gradient;
  Matrix gate_gradient;
};

/// One token at a time, straight from the definition.
DeltaRuleSolution solve_delta_rule(const DeltaRuleProblem& problem);

}  // namespace pptrain
