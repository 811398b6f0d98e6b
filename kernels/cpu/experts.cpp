#include "pptrain/backend/experts.hpp"

#include "cpu_backend.hpp"

namespace pptrain::cpu {

std::unique_ptr<ExpertOperations> CpuBackend::experts() { return std::make_unique<ExpertOperations>(); }

}  // namespace pptrain::cpu
