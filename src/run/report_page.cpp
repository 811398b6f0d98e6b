#include "pptrain/run/report_page.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "pptrain/base/log.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {
namespace {

constexpr std::string_view page_style = R"(
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em; margin-bottom: .2em } h2 { font-size: 1.05em; margin: 1.4em 0 .4em }
[role=alert] { border-left: 4px solid #d9534f; background: #d9534f22; padding: .6em 1em }
pre { white-space: pre-wrap; opacity: .8 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 2em }
svg { width: 100%; font-size: 12px } text { fill: currentColor } line { stroke: #8884 }
polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round }
table { border-spacing: 0 4px; width: 100% } td { padding-right: 1em } td:last-child { width: 55%; padding: 0 }
td svg { display: block; height: 20px; background: #8882 } meter { width: 100% }
)";
constexpr std::array palette{"#2f7ed8", "#e8833a", "#3aa675", "#b45bcf", "#d9534f", "#8a8a8a"};

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    safe += std::string_view("<>&\"'").find(letter) == std::string::npos
                ? std::string(1, letter)
                : fmt::format("&#{};", static_cast<int>(letter));
  }
  return safe;
}

using Curve = Curves::mapped_type;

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

/// Of all curves whose tag starts with `prefix`.
std::string chart(std::string_view title, const Curves& all, std::string_view prefix, int64_t steps, bool from_zero) {
  Curves curves;
  double least = from_zero ? 0 : INFINITY;
  double most = -INFINITY;
  for (const auto& [tag, curve] : all) {
    if (!tag.starts_with(prefix)) continue;
    for (const auto& [step, value] : curves[tag] = thinned(curve)) {
      least = std::min(least, value);
      most = std::max(most, value);
    }
  }
  if (curves.empty()) return {};
  const std::vector<double> levels = ticks_over(least, most);
  const auto x = [&](double step) { return 62 + 440 * step / static_cast<double>(steps); };
  const auto y = [&](double value) { return 200 - 190 * (value - levels.front()) / (levels.back() - levels.front()); };
  std::string svg;
  for (const double level : levels) {
    svg += fmt::format(
        R"(<line x1="62" x2="502" y1="{0:.1f}" y2="{0:.1f}"/><text x="56" y="{1:.1f}" text-anchor="end">{2:.5g}</text>)",
        y(level), y(level) + 4, level);
  }
  for (const double step : ticks_over(0, std::max(5.0, static_cast<double>(steps)))) {
    if (step <= static_cast<double>(steps))
      svg += fmt::format(R"(<text x="{:.1f}" y="218" text-anchor="middle">{:.0f}</text>)", x(step), step);
  }
  std::string legend;
  size_t drawn = 0;
  for (const auto& [tag, curve] : curves) {
    const char* colour = palette.at(drawn++ % palette.size());
    std::string points;
    for (const auto& [step, value] : curve) {
      points += fmt::format("{:.1f},{:.1f} ", x(step), y(value));
      if (curve.size() <= 30)
        svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"/>)", x(step), y(value), colour);
    }
    svg += fmt::format(R"(<polyline stroke="{}" points="{}"/>)", colour, points);
    legend += fmt::format(R"( &nbsp; <span style="color: {}">{} {:.5g}</span>)", colour,
                          curves.size() > 1 ? escaped(tag.substr(prefix.size())) : "", all.at(tag).back().second);
  }
  return fmt::format(R"(<section><h2>{}{}</h2><svg viewBox="0 0 520 225" role="img">{}</svg></section>)", title, legend,
                     svg);
}

std::string memory_table(const std::vector<RankView>& ranks) {
  std::string rows;
  for (const RankView& rank : ranks) {
    rows += fmt::format(
        R"(<tr><td>{}<td>{} used, {} planned, of {}<td style="width: 25%"><meter value="{}" max="{}"></meter>)",
        escaped(rank.name), format_bytes(rank.used_bytes), format_bytes(rank.planned_bytes),
        format_bytes(rank.capacity_bytes), rank.used_bytes, rank.capacity_bytes);
  }
  return "<h2>Memory</h2><table>" + rows + "</table>";
}

std::string timeline_table(const std::vector<RankView>& ranks) {
  double length = 1e-9;
  for (const RankView& rank : ranks) length = std::max(length, rank.passes.empty() ? 0 : rank.passes.back().end);
  std::string rows;
  for (size_t index = 0; index < ranks.size(); ++index) {
    std::string bars;
    double busy = 0;
    for (const auto& [label, begin, end] : ranks[index].passes) {
      busy += end - begin;
      bars += fmt::format(R"(<rect x="{:.3f}%" width="{:.3f}%" height="20" fill="{}"><title>{}</title></rect>)",
                          100 * begin / length, 96 * (end - begin) / length,
                          palette.at(label.starts_with("forward") ? 0 : 1), escaped(label));
    }
    rows += fmt::format(R"(<tr><td>Rank {}, idle {:.0f}%<td style="width: 82%"><svg>{}</svg>)", index,
                        100 * (1 - busy / length), bars);
  }
  return fmt::format(
      R"(<h2>One step of {:.3g} s &nbsp; <span style="color: {}">forward</span> <span style="color: {}">backward</span></h2><table>{}</table>)",
      length, palette[0], palette[1], rows);
}

std::string_view ending_of(RunState state) {
  constexpr std::array endings{"</p>", ": finished</p>", ": stopped by a signal</p>", ": the run failed</p>"};
  return endings.at(static_cast<size_t>(state));
}

}  // namespace

std::string report_page(const RunDescription& run, const Curves& curves) {
  const double step = curves.contains("train/loss") ? curves.at("train/loss").back().first : 0;
  const std::string charts = chart("Loss", curves, "train/loss", run.steps, false) +
                             chart("Evaluation loss", curves, "eval/", run.steps, false) +
                             chart("Learning rate", curves, "train/learning_rate", run.steps, true) +
                             chart("Tokens a second", curves, "train/tokens_per_second", run.steps, true);
  const std::string alert = run.alert.empty() ? "" : fmt::format(R"(<p role="alert">{}</p>)", escaped(run.alert));
  return fmt::format(R"({0}{1}
<title>{2}</title><style>{3}</style><h1>{2}</h1><p>Step {4:.0f} of {5}{6}{7}<pre>{8}</pre><main>{9}</main>{10}</html>
)",
                     report_page_start,
                     run.state == RunState::running ? R"(<meta http-equiv="refresh" content="15">)" : "",
                     escaped(run.title), page_style, step, run.steps, ending_of(run.state), alert, escaped(run.summary),
                     charts, run.ranks.empty() ? "" : memory_table(run.ranks) + timeline_table(run.ranks));
}

bool shows_finished_run(std::string_view page) { return page.find(ending_of(RunState::finished)) != std::string::npos; }

}  // namespace pptrain
