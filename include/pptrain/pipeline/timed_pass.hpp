#pragma once

#include "pptrain/backend/profile.hpp"
#include "pptrain/base/json.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TimedPass, name, begin, end)

}  // namespace pptrain
