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

inline constexpr std::string_view report_page_start =
    R"(<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">)";

enum class RunState : uint8_t { running, finished, stopped, failed };

struct RunDescription {
  std::string title;
  std::string summary;
  int64_t steps = 0;
  std::string settings{};
  std::vector<RankView> ranks{};
  RunState state = RunState::running;
  std::string alert{};  ///< what went wrong
};

/// HTML with no script, which loads nothing. While the run goes on, it reloads itself.
std::string report_page(const RunDescription& run, const Curves& curves);
bool shows_finished_run(std::string_view page);

}  // namespace pptrain
