#pragma once

#include "pptrain/generate/exact_match.hpp"

namespace pptrain {

/// Prints a stored adapter's evaluation loss on rank 0, and with `generated` its exact matches. All ranks call it.
void evaluate_adapter(World& world, const Config& given, const AdapterChoice& adapter,
                      const std::optional<ExactMatchSettings>& generated);

}  // namespace pptrain
