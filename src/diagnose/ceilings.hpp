#pragma once

#include "pptrain/core/backend.hpp"

namespace pptrain {

/// The best that the device does on one large product and on one large sum.
struct Ceilings {
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

Ceilings measure_ceilings(Backend& backend, DType precision);

}  // namespace pptrain
