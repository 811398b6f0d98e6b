#pragma once

#include "batches.hpp"

namespace pptrain {

/// Fills in the batch, the run's length and the rate, where they are "auto". A run that has begun keeps its own.
Config settle_automatic_values(Config config, const Dataset& data, const ModelSpec& model, const StoredRun& stored);
/// TOML that describes the same run as `settled`, with all its defaults and without secrets.
std::string settings_text(Config settled, const AdapterSpec& adapter, const RunShape& shape, const RateCurve& curve);

}  // namespace pptrain
