#pragma once

#include "pptrain/base/json.hpp"

namespace pptrain {

/// A pass, from the arrival of its input to its end, in seconds.
struct TimedPass {
  std::string name;
  double begin = 0;
  double end = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TimedPass, name, begin, end)

}  // namespace pptrain
