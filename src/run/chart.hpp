#pragma once

#include <array>

#include "pptrain/run/report_page.hpp"

namespace pptrain {

inline constexpr std::array palette{"#2f7ed8", "#e8833a", "#3aa675", "#b45bcf",
                                    "#d9534f", "#8a8a8a", "#1fb5c4", "#b59a1f"};

/// So that it stays text in a page.
std::string escaped(std::string_view text);

using Curve = Curves::mapped_type;

struct ChartLine {
  std::string name;
  const Curve* curve;  ///< null leaves the line out, and keeps the others' colours
};

/// A dashed upright line.
struct ChartMark {
  double step;
  std::string name;
  bool at_top = true;
};

struct Chart {
  std::string title;
  std::vector<ChartLine> lines;
  bool from_zero = false;
  std::vector<ChartMark> marks{};

  /// Empty if there is no line to draw.
  std::string html(int64_t steps) const;
};

}  // namespace pptrain
