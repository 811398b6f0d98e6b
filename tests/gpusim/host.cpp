// With GPUSIM_HOST_MIB, the host seems to have that much memory. The linker sends the product's question here.

#include "machine.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): these are the linker's names.
extern "C" int64_t __real__ZN7pptrain20available_host_bytesEv();

extern "C" int64_t __wrap__ZN7pptrain20available_host_bytesEv() {
  return gpusim::pretended_host_bytes().value_or(__real__ZN7pptrain20available_host_bytesEv());
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
