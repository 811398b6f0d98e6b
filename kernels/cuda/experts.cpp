#include "pptrain/backend/experts.hpp"

#include "cuda_backend.hpp"

namespace pptrain::cuda {

std::unique_ptr<ExpertOperations> CudaBackend::experts() { return std::make_unique<ExpertOperations>(); }

}  // namespace pptrain::cuda
