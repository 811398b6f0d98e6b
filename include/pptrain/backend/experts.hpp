#pragma once

namespace pptrain {

class ExpertOperations {
 public:
  virtual ~ExpertOperations() = default;
};

}  // namespace pptrain
