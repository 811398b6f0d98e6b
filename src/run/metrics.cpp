#include "pptrain/run/metrics.hpp"

#include <sstream>

#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

const fs::path& reset_to_rows(const std::string& rows, const fs::path& path) {
  if (!fs::exists(path) || read_file(path) != rows) replace_file(path, rows);
  return path;
}

/// Each starts with a comma.
std::string fields_of(const Figures& figures) {
  std::string fields;
  for (const auto& [name, value] : figures) fields += fmt::format(", {}: {}", Json(name).dump(), Json(value).dump());
  return fields;
}

}  // namespace

Metrics::Metrics(const fs::path& path, std::string rows, int64_t steps, std::string log_prefix)
    : rows_(std::move(rows)),
      file_(reset_to_rows(rows_, path), File::Mode::append),
      steps_(steps),
      log_prefix_(std::move(log_prefix)) {}

void Metrics::append(const std::string& row) {
  file_.write(row + "\n");
  rows_ += row + "\n";
  watching_->add(row);
}

void Metrics::record(const StepResult& result) {
  append(fmt::format(
      R"({{"step": {}, "loss": {}, "grad_norm": {}, "learning_rate": {}, "tokens": {}, "seconds": {:.6f}, "epoch": {:.4f}{}{}}})",
      result.step, result.loss, result.gradient_norm, result.learning_rate, result.tokens, result.seconds, result.epoch,
      result.int8_share ? fmt::format(R"(, "int8_share": {:.4f})", *result.int8_share) : "",
      fields_of(result.figures)));
  if (!bar_) return;  // a sweep shows its progress as a whole
  tokens_ += result.tokens;
  seconds_ += result.seconds;
  bar_->update(result.step, fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s", result.step, steps_, result.loss,
                                        static_cast<double>(result.tokens) / result.seconds));
}

void Metrics::record_evaluation(int64_t step, double loss, const Figures& sets, const Figures& figures) {
  std::string apart;
  std::string shown;
  if (sets.size() > 1) {
    apart = fmt::format(R"(, "eval_losses": {{{}}})", fields_of(sets).substr(2));
    for (const auto& [name, own] : sets) shown += fmt::format("; {} {:.4f}", name, own);
  }
  for (const auto& [name, value] : figures) shown += fmt::format("; {} {:.3f}", name.substr(name.find('_') + 1), value);
  append(fmt::format(R"({{"step": {}, "eval_loss": {}{}{}}})", step, loss, apart, fields_of(figures)));
  log("{}Evaluation loss at step {}: {:.4f}{}", log_prefix_, step, loss, shown);
}

std::string Metrics::regression_from(std::string_view start) const {
  std::vector<double> losses;
  std::istringstream rows(rows_);
  for (std::string row; std::getline(rows, row);) {
    if (row.find("\"eval_loss\"") != std::string::npos) losses.push_back(Json::parse(row).at("eval_loss"));
  }
  if (losses.empty() || losses.back() <= losses.front()) return {};
  const double best = std::ranges::min(std::span(losses).subspan(1));
  return fmt::format("the adapter is worse than {}: the evaluation loss rose from {:.4f} to {:.4f}. {}", start,
                     losses.front(), losses.back(),
                     best < losses.front()
                         ? fmt::format("Use best_adapter/, which has {:.4f}", best)
                         : "best_adapter/ is no better than the start either. Lower optimizer.learning_rate, "
                           "and check that the evaluation data is like the training data");
}

void Metrics::finish() {
  bar_.reset();
  file_.sync();
  if (tokens_ > 0) log_throughput(tokens_, seconds_);
}

void log_throughput(int64_t tokens, double seconds) {
  log("Trained on {} tokens in {}, at {:.0f} tokens/s", tokens, format_duration(seconds),
      static_cast<double>(tokens) / seconds);
}

}  // namespace pptrain
