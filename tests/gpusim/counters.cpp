#include "counters.hpp"

#include <fmt/format.h>

#include <fstream>

#include "machine.hpp"

namespace gpusim {
namespace {

void write_report() {
  const Counters& c = counters();
  std::string kernels;
  for (const auto& [name, traffic] : c.by_kernel) {
    kernels += fmt::format(R"({}"{}": {{"launches": {}, "bytes": {}}})", kernels.empty() ? "" : ", ", name,
                           traffic.launches, traffic.bytes);
  }
  std::ofstream(fmt::format("{}.{}", setting("GPUSIM_REPORT"), setting("OMPI_COMM_WORLD_RANK", "0")))
      << fmt::format(R"({{"peak_bytes": {}, "peak_used_bytes": {}, "peak_pinned_bytes": {}, )"
                     R"("allocations": {}, "launches_before_last_allocation": {}, )"
                     R"("launches": {}, "host_waits": {}, "transfers": {}, "kernels": {{{}}}}})",
                     c.peak_bytes, c.peak_used_bytes, c.peak_pinned_bytes, c.allocations,
                     c.launches_before_last_allocation, c.launches, c.host_waits, c.transfers, kernels);
}

}  // namespace

Counters& counters() {
  static Counters& all = []() -> Counters& {
    if (!setting("GPUSIM_REPORT").empty()) std::atexit(write_report);
    return *new Counters;  // it must outlast the report
  }();
  return all;
}

}  // namespace gpusim
