#include "pptrain/run/watching.hpp"

#include <sstream>

#include "page.hpp"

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
  for (const auto& [tag, step, value] : points_of(row)) {
    events_.add(tag, step, value, unix_seconds);
    curves_[tag].emplace_back(step, value);
  }
}

void Watching::add(std::string_view row) {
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
  replace_page(page_, report_page(run_, curves_));
  since_page_ = {};
}

}  // namespace pptrain
