#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "pptrain/core/error.hpp"
#include "pptrain/core/files.hpp"

namespace pptrain::fuzzing {

class MemoryFile {
 public:
  explicit MemoryFile(std::string_view content) { File(path(), File::Mode::append).write(content); }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  fs::path path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

 private:
  int descriptor_ = memfd_create("input", MFD_CLOEXEC);
};

template <class Work>
bool is_accepted(const Work& work) {
  try {
    work();
    return true;
  } catch (const Refusal&) {
    return false;
  }
}

}  // namespace pptrain::fuzzing
