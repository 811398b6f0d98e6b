#include "trial.hpp"

namespace pptrain {

void check_experts(Trial& /*trial*/, Depth /*depth*/) {}

}  // namespace pptrain
