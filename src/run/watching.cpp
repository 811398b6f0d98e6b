#include "pptrain/run/watching.hpp"

#include <sstream>

#include "pptrain/base/json.hpp"

namespace pptrain {

Watching::Watching(const fs::path& output_dir, RunDescription run, std::string_view earlier_rows)
    : page_(output_dir / report_name), run_(std::move(run)), events_(output_dir / "tensorboard") {
  std::istringstream rows{std::string(earlier_rows)};
  const double now = unix_seconds_now();
  for (std::string row; std::getline(rows, row);) note(row, now);
  events_.flush();
  write_page();
}

bool Watching::shows_finished(const fs::path& output_dir) {
  const fs::path page = output_dir / report_name;
  return fs::exists(page) && shows_finished_run(read_file(page)) && !fs::exists(partial_name_of(page));
}

void Watching::note(std::string_view row, double unix_seconds) {
  const Json fields = Json::parse(row);
  const auto plot = [&](const std::string& tag, double value) {
    events_.add(tag, fields.at("step"), value, unix_seconds);
    curves_[tag].emplace_back(fields.at("step"), value);
  };
  for (const std::string name : {"loss", "grad_norm", "learning_rate", "epoch", "reward_accuracy", "reward_margin",
                                 "chosen_logp", "rejected_logp"}) {
    if (fields.contains(name)) plot("train/" + name, fields.at(name));
    if (fields.contains("eval_" + name)) plot("eval/" + name, fields.at("eval_" + name));
  }
  if (fields.contains("tokens"))
    plot("train/tokens_per_second", fields.at("tokens").get<double>() / fields.at("seconds").get<double>());
  for (const auto& [set, loss] : field(fields, "eval_losses").items()) plot("eval/loss of " + set, loss);
}

void Watching::add(std::string_view row) {
  constexpr double seconds_between_pages = 10;
  const std::lock_guard lock(mutex_);
  note(row, unix_seconds_now());
  events_.flush();
  if (since_page_.seconds() > seconds_between_pages) write_page();
}

void Watching::show_ranks(std::vector<RankView> ranks) {
  const std::lock_guard lock(mutex_);
  run_.ranks = std::move(ranks);
  write_page();
}

void Watching::end(RunState state, std::string alert) {
  const std::lock_guard lock(mutex_);
  run_.state = state;
  run_.alert = std::move(alert);
  write_page();
}

void Watching::write_page() {
  // Not synced, since it is made again from the rows, and the training waits for it.
  const TemporaryPath partial(partial_name_of(page_));
  File(partial.get(), File::Mode::replace).write(report_page(run_, curves_));
  std::error_code error;
  fs::rename(partial.get(), page_, error);
  if (error) fail_writing(page_, error.message());
  since_page_ = {};
}

}  // namespace pptrain
