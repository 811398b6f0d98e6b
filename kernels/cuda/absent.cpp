// What a build without CUDA has in place of this folder.

#include "pptrain/base/error.hpp"
#include "pptrain/base/files.hpp"
#include "pptrain/kernels/cuda.hpp"

namespace pptrain {

bool nvidia_driver_loaded() { return fs::exists("/proc/driver/nvidia"); }

std::vector<Gpu> visible_gpus() {
  refuse("this pptrain was built without CUDA. Run tools/build on a machine with a GPU");
}

std::unique_ptr<Backend> make_cuda_backend(const Gpu& /*gpu*/) { fail("this pptrain was built without CUDA"); }

std::string cuda_versions() { return "no CUDA"; }

}  // namespace pptrain
