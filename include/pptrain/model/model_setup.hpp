#pragma once

#include "pptrain/architecture/adapter.hpp"

namespace pptrain {

/// The model as it is trained.
struct ModelSetup {
  ModelSpec spec;
  AdapterSpec adapter;

  /// For each layer, the first one that needs the same memory and runs the same operations.
  std::vector<int> representatives() const;
};

}  // namespace pptrain
