#pragma once

// Which frozen products run in 8 bits, and the measurement that decides it.

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Lists by product have an entry for each layer, product and direction.
inline constexpr size_t entries_per_layer = 2 * all_products.size();
inline size_t entry_of(int layer, Product product, Direction direction) {
  return layer * entries_per_layer + 2 * static_cast<size_t>(product) + static_cast<size_t>(direction);
}

/// Rows from all over a result, on the host.
class RowSample {
 public:
  RowSample(Backend& backend, const Tensor& result);

  /// The root mean square over the rows of their relative errors, so that no token with huge values hides the others.
  double error_against(const RowSample& exact, int64_t first_column, int64_t count) const;

 private:
  int64_t columns_;
  std::vector<float> values_;
};

}  // namespace pptrain
