#pragma once

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "pptrain/hub/model_files.hpp"

namespace pptrain::testing {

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

class MemoryModel final : public ModelFiles {
 public:
  MemoryModel(std::initializer_list<std::pair<std::string, std::string_view>> contents)
      : ModelFiles("in memory"), files_(contents.begin(), contents.end()) {}

  std::optional<fs::path> find(const std::string& file) override {
    return files_.contains(file) ? std::optional(files_.at(file).path()) : std::nullopt;
  }

 private:
  std::map<std::string, MemoryFile> files_;
};

}  // namespace pptrain::testing
