#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace gpusim {

/// What is written to GPUSIM_REPORT when the process ends.
struct Counters {
  int64_t peak_bytes = 0;       ///< from cudaMalloc
  int64_t peak_used_bytes = 0;  ///< with the context and NCCL's memory
  int64_t peak_pinned_bytes = 0;
  int64_t allocations = 0;
  int64_t launches_before_last_allocation = 0;
  int64_t launches = 0;
  int64_t host_waits = 0;
  int64_t transfers = 0;

  /// Each tensor that a launch is given counts once, or twice if it is updated in place.
  struct Traffic {
    int64_t launches = 0;
    int64_t bytes = 0;
  };
  std::map<std::string, Traffic> by_kernel;
  int64_t bytes_of_next_launch = 0;
};
Counters& counters();

}  // namespace gpusim
