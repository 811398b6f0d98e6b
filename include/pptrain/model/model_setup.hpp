#pragma once

#include "pptrain/architecture/adapter.hpp"

namespace pptrain {

/// The model as it is trained.
struct ModelSetup {
  ModelSpec spec;
  AdapterSpec adapter;               ///< in a sweep, it only sizes the layers: it covers each of those below
  std::vector<AdapterSpec> sweep{};  ///< empty for a single run

  std::span<const AdapterSpec> adapters() const { return sweep.empty() ? std::span(&adapter, 1) : std::span(sweep); }
  /// Makes it a sweep, or adds to the sweep.
  void add_to_sweep(const AdapterSpec& more);

  /// For each layer, the first one that needs the same memory and runs the same operations.
  std::vector<int> representatives() const;
};

}  // namespace pptrain
