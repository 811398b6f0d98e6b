#pragma once

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The best that the device does on a large GEMM in the job's precision, on a large copy, and on a GEMM in int8.
struct Roofline {
  double flops_per_second = 0;
  double bytes_per_second = 0;  ///< read plus written
  double int8_operations_per_second = 0;
};

Roofline measure_roofline(Backend& backend, DType precision);
/// The bytes a second that reach the device from pinned host memory.
double measure_host_link(Backend& backend);

}  // namespace pptrain
