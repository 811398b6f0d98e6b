#include "pptrain/backend/delta_rule.hpp"

#include "cpu_backend.hpp"

namespace pptrain::cpu {

std::unique_ptr<DeltaRuleOperations> CpuBackend::delta_rule() { return std::make_unique<DeltaRuleOperations>(); }

}  // namespace pptrain::cpu
