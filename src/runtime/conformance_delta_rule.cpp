#include "trial.hpp"

namespace pptrain {

void check_delta_rule(Trial& /*trial*/, Depth /*depth*/) {}

}  // namespace pptrain
