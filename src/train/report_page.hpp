#pragma once

#include <map>
#include <string>
#include <vector>

#include "pptrain/pipeline/timed_pass.hpp"

namespace pptrain {

/// (step, value) by TensorBoard's tag.
using Curves = std::map<std::string, std::vector<std::pair<double, double>>>;

/// One rank, during one step.
struct RankView {
  std::string name;
  int64_t planned_bytes = 0;
  int64_t used_bytes = 0;
  int64_t capacity_bytes = 0;
  std::vector<TimedPass> passes;
};

struct RunDescription {
  std::string title;
  std::string summary;
  int64_t steps = 0;
  std::vector<RankView> ranks;
};

/// HTML with no script, which loads nothing. While `running`, it reloads itself.
std::string report_page(const RunDescription& run, const Curves& curves, bool running);

}  // namespace pptrain
