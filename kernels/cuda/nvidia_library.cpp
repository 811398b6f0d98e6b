#include "pptrain/kernels/nvidia_library.hpp"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <glob.h>

#include <span>
#include <sstream>
#include <vector>

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain::cuda {
namespace {

/// LD_LIBRARY_PATH, the binary's run path and the system's folders.
std::vector<std::string> loader_folders() {
  void* program = dlopen(nullptr, RTLD_NOW);
  Dl_serinfo sizes{};
  dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes);
  std::vector<Dl_serinfo> listing(sizes.dls_size / sizeof sizes + 1, sizes);
  dlinfo(program, RTLD_DI_SERINFO, listing.data());
  std::vector<std::string> folders;
  for (const Dl_serpath& path : std::span(&listing[0].dls_serpath[0], sizes.dls_cnt))
    folders.emplace_back(path.dls_name);
  return folders;
}

/// Those, then toolkits, then NVIDIA's wheels in every Python on the PATH and in the user's own packages.
std::vector<std::string> folder_patterns() {
  std::vector<std::string> patterns = loader_folders();
  for (const char* variable : {"NCCL_HOME", "CUDA_HOME"}) {
    if (const auto prefix = environment(variable)) patterns.push_back(*prefix + "/lib*");
  }
  patterns.insert(patterns.end(), {"/usr/local/cuda/lib*", "/usr/local/cuda*/lib*"});
  std::istringstream path(environment("PATH").value_or("") + ":/usr/local/bin");
  for (std::string bin; std::getline(path, bin, ':');) {
    if (bin.starts_with('/')) patterns.push_back(bin + "/../lib/python3*/*-packages/nvidia/*/lib");
  }
  patterns.emplace_back("~/.local/lib/python3*/site-packages/nvidia/*/lib");
  return patterns;
}

std::vector<std::string> copies_of(const std::string& file) {
  std::vector<std::string> paths;
  for (const std::string& folder : folder_patterns()) {
    glob_t found{};
    glob(fmt::format("{}/{}", folder, file).c_str(), GLOB_TILDE, nullptr, &found);
    paths.insert(paths.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  }
  return paths;
}

int nccl_version_of(void* library) {
  int version = 0;
  if (auto* get = reinterpret_cast<int (*)(int*)>(dlsym(library, "ncclGetVersion"))) get(&version);
  return version;
}

int toolkit_version_of(void* cublas_lt) {
  auto* get = reinterpret_cast<size_t (*)()>(dlsym(cublas_lt, "cublasLtGetCudartVersion"));
  return get ? static_cast<int>(get()) : 0;
}

/// With RTLD_LOCAL, a copy that is passed over lends no symbol to the one that is taken.
void* load(const std::string& file, int wanted_version, int (*version_of)(void*)) {
  void* newest = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  const std::string reason = newest ? "" : dlerror();
  for (const std::string& path : copies_of(file)) {
    if (newest && version_of(newest) >= wanted_version) break;
    void* other = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (other && (!newest || version_of(other) > version_of(newest))) newest = other;
  }
  if (!newest) {
    refuse("cannot load {} ({}). Add its folder to LD_LIBRARY_PATH, or install PyTorch for CUDA {}, which brings it",
           file, reason, CUDART_VERSION / 1000);
  }
  return newest;
}

std::string file_of(Library library) {
  return library == Library::nccl ? "libnccl.so.2" : fmt::format("libcublasLt.so.{}", CUDART_VERSION / 1000);
}

void* handle_of(Library library) {
  if (library == Library::nccl) {
    static void* const nccl = load(file_of(library), oldest_nccl, nccl_version_of);
    return nccl;
  }
  constexpr int first_for_rtx_50 = 12080;
  static void* const cublas_lt = load(file_of(library), std::min(CUDART_VERSION, first_for_rtx_50), toolkit_version_of);
  return cublas_lt;
}

}  // namespace

void* find_function(Library library, const char* name) {
  if (void* loaded = dlsym(RTLD_DEFAULT, name)) return loaded;
  void* address = dlsym(handle_of(library), name);
  if (!address) refuse("{} has no function {}. Install a newer version", file_of(library), name);
  return address;
}

}  // namespace pptrain::cuda
