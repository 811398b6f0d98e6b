#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The rates that kernels sustain, as multiples of the peaks in Speed.
struct Efficiency {
  double matmul = 0;
  double int8_matmul = 0;
  double attention = 0;
  double memory = 0;
  double grouped = 0.8;  ///< the share of a matmul's rate that the experts' GEMMs reach
};

/// A device's peak, from its data sheet. A table and not a timing, so that plans repeat.
struct Speed {
  double flops_per_second = 0;  ///< 16 bits with 32-bit sums, dense
  double bytes_per_second = 0;
  Efficiency efficiency{};
};

struct RankDevice {
  int64_t capacity_bytes = 0;
  std::optional<Speed> speed;  ///< unless all have one, they count as equally fast
  std::string host;
  int architecture = 89;
};

struct Machines {
  DeviceKind device = DeviceKind::cpu;
  std::vector<RankDevice> ranks;
  std::map<std::string, int64_t> host_bytes;  ///< for all ranks of a host together; no entry means no limit

  /// The job's, given model.precision. Refuses one that a device lacks.
  DType precision(std::optional<DType> wanted) const;
  bool speeds_known() const;
  Speed speed_of(int rank) const;
};

/// For a name such as "NVIDIA GeForce RTX 4090".
std::optional<Speed> speed_of_card(std::string_view name);
/// From "2x24GiB,1xrtx3090", dealt out evenly over `nodes`.
Machines describe_machines(const std::string& gpus, int nodes, std::optional<int64_t> host_bytes);

}  // namespace pptrain
