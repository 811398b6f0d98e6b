#pragma once

// What the checks of the experts' operations share.

#include "pptrain/backend/experts.hpp"
#include "trial.hpp"

namespace pptrain {

/// A routing on the device, and what it should hold.
struct RoutedTokens {
  struct Row {
    int64_t token;
    int64_t choice;
    int64_t expert;
    double weight;
  };

  /// `choices` and `weights` are [tokens, chosen]. Nothing is routed yet.
  RoutedTokens(Trial& trial, const Matrix& choices, const Matrix& weights, int64_t experts);

  int64_t count() const { return std::ssize(rows); }
  int64_t source_of(int64_t row, RowPer row_per) const { return row_per == RowPer::token ? rows[row].token : row; }

  Routing routing;
  std::vector<Row> rows;
};

/// Routes each token to two experts: the last, which so has them all, and one of the others, which get `counts`.
RoutedTokens route_with_counts(Trial& trial, const std::vector<int64_t>& counts);
/// The result must be NaN in the `poisoned` rows, and nowhere else.
void compare_nan_rows(Trial& trial, std::string_view what, const Tensor& got,
                      const std::function<bool(int64_t)>& poisoned);

void check_routing(Trial& trial);
void check_expert_matmuls(Trial& trial, Depth depth);

}  // namespace pptrain
