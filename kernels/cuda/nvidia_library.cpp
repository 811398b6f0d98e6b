#include "pptrain/kernels/nvidia_library.hpp"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <glob.h>

#include <sstream>
#include <vector>

#include "pptrain/core/error.hpp"
#include "pptrain/core/system.hpp"

namespace pptrain::cuda {
namespace {

/// Toolkits, then NVIDIA's wheels in every Python on the PATH and in the user's own packages.
std::vector<std::string> folder_patterns() {
  std::vector<std::string> patterns{environment("CUDA_HOME").value_or("/usr/local/cuda") + "/lib*",
                                    "/usr/local/cuda*/lib*"};
  std::istringstream path(environment("PATH").value_or("") + ":/usr/local/bin");
  for (std::string bin; std::getline(path, bin, ':');) {
    if (bin.starts_with('/')) patterns.push_back(bin + "/../lib/python3*/*-packages/nvidia/*/lib");
  }
  patterns.emplace_back("~/.local/lib/python3*/site-packages/nvidia/*/lib");
  return patterns;
}

void* load(const std::string& file) {
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL);
  const std::string reason = library ? "" : dlerror();
  for (const std::string& folder : folder_patterns()) {
    glob_t found{};
    glob(fmt::format("{}/{}", folder, file).c_str(), GLOB_TILDE, nullptr, &found);
    for (size_t i = 0; i < found.gl_pathc && !library; ++i) library = dlopen(found.gl_pathv[i], RTLD_NOW | RTLD_GLOBAL);
    globfree(&found);
  }
  if (!library) {
    refuse("cannot load {} ({}). Add its folder to LD_LIBRARY_PATH, or install PyTorch for CUDA {}, which brings it",
           file, reason, CUDART_VERSION / 1000);
  }
  return library;
}

}  // namespace

void* find_function(Library library, const char* name) {
  if (void* loaded = dlsym(RTLD_DEFAULT, name)) return loaded;
  const std::string file =
      library == Library::nccl ? "libnccl.so.2" : fmt::format("libcublasLt.so.{}", CUDART_VERSION / 1000);
  void* address = dlsym(load(file), name);
  if (!address) refuse("{} has no function {}. Install a newer version", file, name);
  return address;
}

}  // namespace pptrain::cuda
