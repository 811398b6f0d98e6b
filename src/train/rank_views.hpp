#pragma once

#include "pptrain/run/report_page.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

/// Runs `step`, and returns how each rank spent it. All ranks call it.
std::vector<RankView> observe(const World& world, LoadedModel& model, const std::function<void()>& step);

}  // namespace pptrain
