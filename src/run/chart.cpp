#include "chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

/// Means of neighbouring points, so that the page's size does not grow with the run.
Curve thinned(const Curve& curve) {
  const int64_t group = divide_up(std::ssize(curve), 400);
  Curve means(divide_up(std::ssize(curve), group));
  for (int64_t i = 0; i < std::ssize(curve); ++i) {
    const auto members = static_cast<double>(std::min(group, std::ssize(curve) - i / group * group));
    means[i / group].first += curve[i].first / members;
    means[i / group].second += curve[i].second / members;
  }
  return means;
}

/// Round numbers from `least` to `most`, both included.
std::vector<double> ticks_over(double least, double most) {
  const double span = std::max({most - least, 1e-3 * std::abs(most), 1e-9});  // a flat curve may differ by rounding
  double step = std::pow(10, std::floor(std::log10(span / 5)));
  for (const double growth : {2.0, 2.5, 2.0}) step *= span / step > 5 ? growth : 1;
  std::vector ticks{std::floor(least / step) * step};
  while (ticks.size() < 2 || ticks.back() < most) ticks.push_back(ticks.back() + step);
  return ticks;
}

/// From steps and values to the picture's coordinates.
struct Axes {
  double steps;
  std::vector<double> levels;

  double x(double step) const { return 62 + 440 * step / steps; }
  double y(double value) const { return 200 - 190 * (value - levels.front()) / (levels.back() - levels.front()); }
};

std::string grid_of(const Axes& axes) {
  std::string svg;
  for (const double level : axes.levels) {
    svg += fmt::format(
        R"(<line x1="62" x2="502" y1="{0:.1f}" y2="{0:.1f}"/><text x="56" y="{1:.1f}" text-anchor="end">{2:.5g}</text>)",
        axes.y(level), axes.y(level) + 4, level);
  }
  for (const double step : ticks_over(0, std::max(5.0, axes.steps))) {
    if (step <= axes.steps)
      svg += fmt::format(R"(<text x="{:.1f}" y="218" text-anchor="middle">{:.0f}</text>)", axes.x(step), step);
  }
  return svg;
}

std::string drawn(const Axes& axes, const Curve& curve, const char* colour) {
  std::string points;
  std::string dots;
  for (const auto& [step, value] : curve) {
    points += fmt::format("{:.1f},{:.1f} ", axes.x(step), axes.y(value));
    if (curve.size() <= 30)
      dots +=
          fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"/>)", axes.x(step), axes.y(value), colour);
  }
  return fmt::format(R"({}<polyline stroke="{}" points="{}"/>)", dots, colour, points);
}

std::string drawn(const Axes& axes, const ChartMark& mark) {
  return fmt::format(
      R"(<line class="mark" x1="{0:.1f}" x2="{0:.1f}" y1="10" y2="200"/><text x="{1:.1f}" y="{2}" text-anchor="end">{3}</text>)",
      axes.x(mark.step), axes.x(mark.step) - 3, mark.at_top ? 22 : 38, escaped(mark.name));
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    safe += std::string_view("<>&\"'").find(letter) == std::string::npos
                ? std::string(1, letter)
                : fmt::format("&#{};", static_cast<int>(letter));
  }
  return safe;
}

std::string Chart::html(int64_t steps) const {
  std::map<size_t, Curve> shown;
  double least = from_zero ? 0 : INFINITY;
  double most = -INFINITY;
  for (size_t line = 0; line < lines.size(); ++line) {
    if (!lines[line].curve) continue;
    for (const auto& [step, value] : shown[line] = thinned(*lines[line].curve)) {
      least = std::min(least, value);
      most = std::max(most, value);
    }
  }
  if (shown.empty()) return {};
  const Axes axes{static_cast<double>(steps), ticks_over(least, most)};
  std::string svg = grid_of(axes);
  for (const ChartMark& mark : marks) svg += drawn(axes, mark);
  std::string legend;
  for (const auto& [line, curve] : shown) {
    const char* colour = palette.at(line % palette.size());
    svg += drawn(axes, curve, colour);
    legend += fmt::format(R"( &nbsp; <span style="color: {}">{} {:.5g}</span>)", colour, escaped(lines[line].name),
                          lines[line].curve->back().second);
  }
  return fmt::format(R"(<section><h2>{}{}</h2><svg viewBox="0 0 520 225" role="img">{}</svg></section>)", title, legend,
                     svg);
}

}  // namespace pptrain
