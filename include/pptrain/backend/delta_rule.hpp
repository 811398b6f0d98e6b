#pragma once

namespace pptrain {

class DeltaRuleOperations {
 public:
  virtual ~DeltaRuleOperations() = default;
};

}  // namespace pptrain
