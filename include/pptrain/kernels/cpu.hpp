#pragma once

#include <memory>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Uses as many threads as OpenMP is set to. `ranks_on_host` share the machine's memory.
std::unique_ptr<Backend> make_cpu_backend(int ranks_on_host);

}  // namespace pptrain
