#include "fault.hpp"

#include <unistd.h>

#include <cstring>

namespace gpusim {

const char*& running() {
  static const char* name = "host code";
  return name;
}

// Signal handlers call it, so it only writes.
void report_fault(const char* message) {
  for (const char* part : {"gpusim: fault in ", running(), ": ", message, "\n"}) {
    if (write(STDERR_FILENO, part, std::strlen(part)) < 0) break;
  }
  _exit(fault_status);
}

}  // namespace gpusim
