#pragma once

#include "frozen_tables.hpp"
#include "token_usage.hpp"

namespace pptrain {

/// The values with which the rows of an adapter's new tokens start, on rank 0. A row that was trained keeps its own.
/// With `restarts`, each other row starts where it learns quickly. All ranks call it, and rank 0 has the `usage`.
std::vector<float> starting_rows(const LoadedModel& model, const FrozenTables& tables, TokenTable table,
                                 const std::optional<TokenUsage>& usage, bool restarts);

}  // namespace pptrain
