#include "pptrain/run/sweep_report.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "chart.hpp"
#include "page.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/run/metrics.hpp"

namespace pptrain {
namespace {

std::string own_settings(const Config& run, const std::vector<Config>& all) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : run.in_toml) {
    const auto differs = [&, &name = key, &own = value](const Config& other) {
      return !other.in_toml.contains(name) || other.in_toml.at(name) != own;
    };
    if (key != "output_dir" && run.given.contains(key) && std::ranges::any_of(all, differs))
      parts.push_back(fmt::format("{} = {}", key, value));
  }
  return list_some(parts, parts.size(), ", ");
}

/// The mean over the last tenth of the steps, since one step's loss says little.
double recent_loss(const Curves& curves) {
  const Curve* losses = curve_in(curves, "train/loss");
  if (!losses) return INFINITY;
  const auto last = std::span(*losses).last((losses->size() + 9) / 10);
  double sum = 0;
  for (const auto& [step, loss] : last) sum += loss;
  return sum / static_cast<double>(last.size());
}

double last_evaluation(const Curves& curves) {
  const Curve* losses = curve_in(curves, "eval/loss");
  return losses ? losses->back().second : INFINITY;
}

std::string loss_text(double loss) { return std::isfinite(loss) ? fmt::format("{:.4f}", loss) : "-"; }

}  // namespace

void SweepReport::check_folder(const Config& config) {
  if (fs::is_regular_file(config.output_dir / metrics_name)) {
    refuse(
        "output_dir: {} holds a single run. Choose another folder for the sweep, or continue that run with --set "
        "sweep=[]",
        config.output_dir.string());
  }
  require_own_file(config.output_dir / report_name, report_page_start);
}

SweepReport::SweepReport(const Config& config, const std::vector<int64_t>& steps, std::string summary)
    : page_(config.output_dir / report_name),
      sweep_{config.output_dir, std::move(summary), std::ranges::max(steps), config_text(config, {})} {
  for (size_t run = 0; run < steps.size(); ++run)
    entries_.push_back({config.sweep[run].name, own_settings(config.sweep[run], config.sweep), steps[run]});
}

void SweepReport::follow(size_t run, std::string_view rows, RunState state) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[run];
  entry.state = state;
  std::istringstream fresh{std::string(rows.substr(std::exchange(entry.bytes_read, rows.size())))};
  for (std::string row; std::getline(fresh, row);) {
    for (const Point& point : points_of(row)) entry.curves[point.tag].emplace_back(point.step, point.value);
  }
  if (since_page_.seconds() > seconds_between_pages) write_page();
}

void SweepReport::show_ranks(std::vector<RankView> ranks) {
  const std::lock_guard lock(mutex_);
  sweep_.ranks = std::move(ranks);
  write_page();
}

void SweepReport::end(RunState state, std::string alert) {
  const std::lock_guard lock(mutex_);
  sweep_.state = state;
  sweep_.alert = std::move(alert);
  write_page();
}

std::vector<std::vector<std::string>> SweepReport::cells() const {
  std::vector<const Entry*> order;
  order.reserve(entries_.size());
  for (const Entry& entry : entries_) order.push_back(&entry);
  std::ranges::stable_sort(order, {}, [](const Entry* entry) {
    return std::tuple(entry->state == RunState::failed, last_evaluation(entry->curves), recent_loss(entry->curves));
  });
  std::vector<std::vector<std::string>> rows{{"Run", "Evaluation loss", "Best", "Training loss", "Steps", "Settings"}};
  for (const Entry* entry : order) {
    const auto best = best_evaluation(entry->curves);
    const Curve* losses = curve_in(entry->curves, "train/loss");
    const bool diverged = entry->state == RunState::failed;
    rows.push_back({entry->name, diverged ? "diverged" : loss_text(last_evaluation(entry->curves)),
                    best ? fmt::format("{:.4f} at step {:.0f}", best->second, best->first) : "-",
                    loss_text(recent_loss(entry->curves)),
                    fmt::format("{:.0f} of {}", losses ? losses->back().first : 0, entry->steps), entry->settings});
  }
  return rows;
}

std::string SweepReport::table() const {
  const auto rows = cells();
  std::vector<size_t> widths(rows[0].size() - 1);
  for (const auto& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size() + 2);
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t column = 0; column < widths.size(); ++column)
      text += fmt::format("{:<{}}", row[column], widths[column]);
    text += row.back() + '\n';
  }
  return text;
}

void SweepReport::write_page() {
  std::string ranking = R"(<table class="runs">)";
  for (const auto& row : cells()) {
    const bool is_heading = ranking.ends_with("\">");
    ranking += "<tr>";
    for (const std::string& cell : row) ranking += (is_heading ? "<th>" : "<td>") + escaped(cell);
  }
  const auto compare = [&](const char* title, const char* tag, bool from_zero) {
    Chart chart{title, {}, from_zero};
    for (const Entry& entry : entries_) chart.lines.push_back({entry.name, curve_in(entry.curves, tag)});
    return chart.html(sweep_.steps);
  };
  const std::string charts =
      compare("Evaluation loss", "eval/loss", false) + compare("Training loss", "train/loss", false) +
      compare("Reward accuracy in evaluation", "eval/reward_accuracy", true) +
      compare("Gradient norm", "train/grad_norm", true) + compare("Learning rate", "train/learning_rate", true);
  replace_page(page_,
               whole_page(sweep_, fmt::format("A sweep of {} run(s)", entries_.size()), ranking + "</table>", charts));
  since_page_ = {};
}

}  // namespace pptrain
