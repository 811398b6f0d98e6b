#include "pptrain/run/report_page.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "chart.hpp"
#include "page.hpp"
#include "pptrain/base/log.hpp"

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
line.mark { stroke: #888; stroke-dasharray: 3 4 } pre.settings { columns: 22em }
polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round }
table { border-spacing: 0 4px; width: 100% } td { padding-right: 1em } td:last-child { width: 55%; padding: 0 }
.runs td:last-child { width: auto } .runs th { text-align: left }
td svg { display: block; height: 20px; background: #8882 } meter { width: 100% }
)";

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

std::vector<ChartMark> marks_of(const Curves& curves) {
  constexpr size_t most_epochs_marked = 8;
  std::vector<ChartMark> marks;
  if (const Curve* epochs = curve_in(curves, "train/epoch")) {
    double ended = std::ceil(epochs->front().second) - 1;
    for (const auto& [step, epoch] : *epochs) {
      if (epoch >= ended + 1) marks.push_back({step, fmt::format("epoch {:.0f}", ended = std::floor(epoch))});
    }
  }
  if (marks.size() > most_epochs_marked) marks.clear();
  if (const auto best = best_evaluation(curves)) marks.push_back({best->first, "best", false});
  return marks;
}

std::string charts_of(const Curves& curves, int64_t steps) {
  const auto line = [&](const char* name, const std::string& tag) { return ChartLine{name, curve_in(curves, tag)}; };
  const auto both = [&](const std::string& name) {
    return std::vector{line("training", "train/" + name), line("evaluation", "eval/" + name)};
  };
  std::vector<ChartLine> losses = both("loss");
  constexpr std::string_view of_set = "eval/loss of ";
  for (const auto& [tag, curve] : curves) {
    if (tag.starts_with(of_set)) losses.push_back({tag.substr(of_set.size()), &curve});
  }
  const auto show = [&](const Chart& chart) { return chart.html(steps); };
  return show({"Loss", losses, false, marks_of(curves)}) +
         show({"Gradient norm", {line("", "train/grad_norm")}, true}) +
         show({"Reward accuracy", both("reward_accuracy"), true}) + show({"Reward margin", both("reward_margin")}) +
         show({"Log-probability of the chosen answers", both("chosen_logp")}) +
         show({"Log-probability of the rejected answers", both("rejected_logp")}) +
         show({"Learning rate", {line("", "train/learning_rate")}, true}) +
         show({"Tokens a second", {line("", "train/tokens_per_second")}, true});
}

std::string standing_of(const Curves& curves) {
  std::string text;
  if (const Curve* epochs = curve_in(curves, "train/epoch"))
    text = fmt::format("Epochs: {:.2f}. ", epochs->back().second);
  if (const auto best = best_evaluation(curves))
    text += fmt::format("Best evaluation loss: {:.4f}, at step {:.0f}.", best->second, best->first);
  return "<p>" + text + "</p>";
}

std::string_view ending_of(RunState state) {
  constexpr std::array endings{"</p>", ": finished</p>", ": stopped by a signal</p>", ": the run failed</p>"};
  return endings.at(static_cast<size_t>(state));
}

}  // namespace

const Curve* curve_in(const Curves& curves, const std::string& tag) {
  return curves.contains(tag) ? &curves.at(tag) : nullptr;
}

std::optional<std::pair<double, double>> best_evaluation(const Curves& curves) {
  const Curve* losses = curve_in(curves, "eval/loss");
  if (!losses || losses->size() < 2) return std::nullopt;
  return std::ranges::min(std::span(*losses).subspan(1), {}, &Curve::value_type::second);
}

std::string whole_page(const RunDescription& run, const std::string& headline, const std::string& standing,
                       const std::string& charts) {
  const std::string alert = run.alert.empty() ? "" : fmt::format(R"(<p role="alert">{}</p>)", escaped(run.alert));
  return fmt::format(
      R"({0}{1}
<title>{2}</title><style>{3}</style><h1>{2}</h1><p>{4}{5}{6}{7}<pre>{8}</pre><main>{9}</main>{10}
<h2>Settings</h2><pre class="settings">{11}</pre></html>
)",
      report_page_start, run.state == RunState::running ? R"(<meta http-equiv="refresh" content="15">)" : "",
      escaped(run.title), page_style, headline, ending_of(run.state), standing, alert, escaped(run.summary), charts,
      run.ranks.empty() ? "" : memory_table(run.ranks) + timeline_table(run.ranks), escaped(run.settings));
}

std::string report_page(const RunDescription& run, const Curves& curves) {
  const Curve* losses = curve_in(curves, "train/loss");
  return whole_page(run, fmt::format("Step {:.0f} of {}", losses ? losses->back().first : 0, run.steps),
                    standing_of(curves), charts_of(curves, run.steps));
}

bool shows_finished_run(std::string_view page) { return page.find(ending_of(RunState::finished)) != std::string::npos; }

}  // namespace pptrain
