#pragma once

#include "bench_report.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

/// Plans and loads the request's model once more, with random weights, and times it with one sequence and with many.
/// All ranks call it, and rank 0 gets the result, which is empty if no cache fits.
std::vector<DecodingRate> time_decoding(World& world, PlanRequest request, Device& device, int64_t sequences);

}  // namespace pptrain
