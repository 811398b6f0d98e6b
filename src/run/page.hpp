#pragma once

// What the report of a run and that of a sweep share.

#include <optional>

#include "pptrain/base/files.hpp"
#include "pptrain/run/report_page.hpp"

namespace pptrain {

inline constexpr double seconds_between_pages = 10;

struct Point {
  std::string tag;
  int64_t step;
  double value;
};
/// Of one row of metrics.jsonl.
std::vector<Point> points_of(std::string_view row);

/// Null if there is none.
const Curves::mapped_type* curve_in(const Curves& curves, const std::string& tag);
/// The step and the loss of best_adapter/, which is never that of step 0.
std::optional<std::pair<double, double>> best_evaluation(const Curves& curves);

/// `headline`, `standing` and `charts` are HTML.
std::string whole_page(const RunDescription& run, const std::string& headline, const std::string& standing,
                       const std::string& charts);
void replace_page(const fs::path& page, const std::string& text);
/// Refuses a file that pptrain would overwrite, unless it begins as pptrain's do.
void require_own_file(const fs::path& file, std::string_view start);

}  // namespace pptrain
