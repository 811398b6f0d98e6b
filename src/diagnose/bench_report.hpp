#pragma once

#include <string>
#include <vector>

#include "pptrain/base/json.hpp"
#include "pptrain/pipeline/timed_pass.hpp"
#include "pptrain/runtime/roofline.hpp"

namespace pptrain {

struct OperationTime {
  int64_t calls = 0;
  double seconds = 0;
  double floor_seconds = 0;  ///< FLOPs or bytes over the roofline, whichever takes longer
};

/// What one rank measured.
struct RankTimes {
  std::string device;
  Roofline roofline;
  int64_t planned_bytes = 0;
  int64_t used_bytes = 0;
  std::map<std::string, OperationTime> operations{};
  std::vector<TimedPass> step{};  ///< the passes of one step, in seconds from its start
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Roofline, flops_per_second, bytes_per_second, int8_operations_per_second)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OperationTime, calls, seconds, floor_seconds)

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankTimes, device, roofline, planned_bytes, used_bytes, operations, step)

struct DecodingRate {
  int64_t sequences = 0;
  int64_t prompt_tokens = 0;  ///< of each
  double tokens_per_second = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DecodingRate, sequences, prompt_tokens, tokens_per_second)

struct BenchReport {
  int64_t step_tokens = 0;
  int64_t length = 0;
  double step_seconds = 0;
  double step_flops = 0;  ///< that the model needs, so without recomputation
  std::vector<RankTimes> ranks{};
  std::vector<DecodingRate> decoding{};

  std::string table() const;
  std::string json() const;
  /// For chrome://tracing or Perfetto.
  std::string chrome_trace() const;
};

}  // namespace pptrain
