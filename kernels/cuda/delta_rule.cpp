#include "pptrain/backend/delta_rule.hpp"

#include "cuda_backend.hpp"

namespace pptrain::cuda {

std::unique_ptr<DeltaRuleOperations> CudaBackend::delta_rule() { return std::make_unique<DeltaRuleOperations>(); }

}  // namespace pptrain::cuda
