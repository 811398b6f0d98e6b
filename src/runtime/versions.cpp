#include "pptrain/runtime/versions.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/comm/transport.hpp"
#include "pptrain/kernels/cuda.hpp"
#include "version.hpp"

namespace pptrain {

std::string versions() {
  return fmt::format("pptrain {}; {}; {}; {}", PPTRAIN_VERSION, cuda_versions(), nccl_version(), mpi_version());
}

}  // namespace pptrain
