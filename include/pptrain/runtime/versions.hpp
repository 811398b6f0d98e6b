#pragma once

#include <string>

namespace pptrain {

/// The versions of pptrain, CUDA, NCCL and MPI, in one line.
std::string versions();

}  // namespace pptrain
