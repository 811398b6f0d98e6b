#pragma once

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The best that the device does on one large product and on one large sum.
struct Roofline {
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

Roofline measure_roofline(Backend& backend, DType precision);

}  // namespace pptrain
