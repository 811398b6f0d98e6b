#pragma once

#include <vector>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

struct Gpu {
  int index = 0;  ///< among the visible ones
  std::string name;
  std::string uuid;
  int architecture = 0;  ///< 89 for sm_89
  int64_t total_bytes = 0;
  bool drives_display = false;
  int processors = 0;
  int64_t shared_bytes_per_processor = 0;
};

bool nvidia_driver_loaded();
/// At least one. Refuses with the cause if there is none.
std::vector<Gpu> visible_gpus();
/// Refuses a card that cannot run the kernels.
std::unique_ptr<Backend> make_cuda_backend(const Gpu& gpu);
/// "CUDA 13.0, driver for CUDA 13.1"
std::string cuda_versions();

}  // namespace pptrain
