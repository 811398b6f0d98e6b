#pragma once

// All ranks call these. Rank 0 prints the result to standard output, as a table or as JSON.

#include "pptrain/comm/world.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {

/// Refuses the machine, after the report, if any check failed. Without a model.path it checks the machine alone.
void run_doctor(World& world, const Config& config, bool as_json);
/// Without a model.path it takes a built-in shape. It decodes so many `sequences` at once, or nothing for 0.
void run_bench(World& world, const Config& config, bool as_json, const std::optional<fs::path>& trace_file,
               int64_t sequences);

}  // namespace pptrain
