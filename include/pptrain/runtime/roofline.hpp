#pragma once

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The device's measured peaks: on one large matmul, and on one large elementwise sum.
struct Roofline {
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

Roofline measure_roofline(Backend& backend, DType precision);

}  // namespace pptrain
