#include <fmt/ranges.h>

#include <span>

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/kernels/cuda.hpp"
#include "pptrain/kernels/cuda_handles.hpp"

namespace pptrain {
namespace {

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

/// The newest CUDA that the driver runs, or 0 without a driver.
int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

std::string why_none(cudaError_t status) {
  if (driver_version() == 0) {
    return "no NVIDIA driver is loaded. Install one; in Docker, pass --gpus all; in Slurm, ask for --gpus";
  }
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format(
        "the driver is too old: it runs CUDA {}, and this build needs {}. Update it, or run tools/build here",
        version_text(driver_version()), CUDART_VERSION / 1000);
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible && (status == cudaErrorNoDevice || status == cudaErrorInvalidDevice)) {
    return fmt::format(
        "CUDA_VISIBLE_DEVICES=\"{}\" hides every card, or names one that is not there. Correct or unset it", visible);
  }
  return fmt::format("CUDA says \"{}\". Check `nvidia-smi`", cudaGetErrorString(status));
}

/// A build from a login node, which has no card to go by, can meet this.
void require_toolkit_for(const Gpu& gpu) {
  int toolkit = 0;
  cuda::check(cudaRuntimeGetVersion(&toolkit), "reading CUDA's version");
  if (gpu.architecture < 100 || toolkit >= 12080) return;
  refuse("GPU {} ({}) needs CUDA 12.8, and this build has {}. Run tools/build here, or with a newer toolkit", gpu.index,
         gpu.name, version_text(toolkit));
}

}  // namespace

bool nvidia_driver_loaded() { return driver_version() > 0; }

std::vector<Gpu> visible_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) refuse("{}", why_none(status == cudaSuccess ? cudaErrorNoDevice : status));
  std::vector<Gpu> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp card{};
    cuda::check(cudaGetDeviceProperties(&card, index), "reading a GPU's properties");
    const auto attribute = [&](cudaDeviceAttr name) {
      int value = 0;
      cuda::check(cudaDeviceGetAttribute(&value, name, index), "reading a GPU's properties");
      return value;
    };
    const bool limits_kernel_time = attribute(cudaDevAttrKernelExecTimeout) != 0;  // to keep a desktop responsive
    const std::span uuid(reinterpret_cast<const uint8_t*>(card.uuid.bytes), sizeof card.uuid.bytes);
    gpus.push_back({index, card.name, fmt::format("{:02x}", fmt::join(uuid, "")), 10 * card.major + card.minor,
                    static_cast<int64_t>(card.totalGlobalMem), limits_kernel_time,
                    attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)});
    require_toolkit_for(gpus.back());
  }
  return gpus;
}

std::string cuda_versions() {
  const int driver = driver_version();
  return fmt::format("CUDA {}, {}", version_text(CUDART_VERSION),
                     driver == 0 ? "no driver" : "driver for CUDA " + version_text(driver));
}

}  // namespace pptrain
