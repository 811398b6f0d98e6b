#pragma once

// The checks before every run. All ranks call each of them.

#include "pptrain/comm/transport.hpp"
#include "pptrain/hub/model_files.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

struct Device {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Transport> transport;
  bool uses_nccl = false;
  int sharing_ranks = 1;   ///< on this rank's GPU
  int64_t link_bytes = 0;  ///< the GPU memory that this rank's transport holds
  Machines machines;       ///< with the GPUs' memory as it was before the links took theirs
  DType precision = DType::f32;
};

/// Comes before MPI starts, since MPI's first message is what would hang.
void warn_of_virtual_interfaces();
/// Gives each rank a device and links that have passed their checks, and logs which they are.
Device open_device(World& world, const Config& config);
/// Makes and logs the plan, and links the replicas. That may replace the transport, so no TransferBuffer may be open.
Plan settle_plan(World& world, PlanRequest request, Device& device);
void require_same_model(const World& world, ModelFiles& files);

/// For one process alone: what a job with a rank for each of this machine's GPUs would find.
Machines local_machines(const HardwareSettings& settings);
/// For rank 0 alone. Refuses a folder that cannot be made, written to, or hold `bytes`. Returns its state.
std::string check_output_folder(const fs::path& folder, int64_t bytes, std::string_view setting = "output_dir");

}  // namespace pptrain
