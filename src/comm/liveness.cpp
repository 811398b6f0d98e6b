#include "liveness.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace pptrain {

Liveness::Liveness(std::vector<std::string> hosts, double timeout_seconds)
    : hosts_(std::move(hosts)), timeout_seconds_(timeout_seconds), ranks_(hosts_.size(), {{0, false, "starting"}}) {}

void Liveness::report(int rank, const Activity& activity) {
  if (activity.progress != ranks_[rank].activity.progress) stalled_seconds_ = 0;
  ranks_[rank] = {activity, 0};
}

void Liveness::pass_time(double seconds) {
  stalled_seconds_ += seconds;
  for (Rank& rank : ranks_) rank.silent_seconds += seconds;
}

std::string Liveness::name_of(int rank) const { return fmt::format("rank {} on {}", rank, hosts_[rank]); }

std::optional<std::string> Liveness::silence_of(int rank, double grace_seconds) const {
  if (ranks_[rank].silent_seconds <= timeout_seconds_ + grace_seconds) return std::nullopt;
  return fmt::format(
      "{} has been silent for {:g} s (hardware.timeout_seconds); it was {}. Check that host and its network",
      name_of(rank), timeout_seconds_, ranks_[rank].activity.doing);
}

std::optional<std::string> Liveness::absence_of(int rank, double seconds) const {
  if (ranks_[rank].silent_seconds <= seconds) return std::nullopt;
  return fmt::format("{} does not answer, and may have died; it was {}", name_of(rank), ranks_[rank].activity.doing);
}

std::optional<std::string> Liveness::verdict() const {
  const int count = static_cast<int>(ranks_.size());
  for (int rank = 0; rank < count; ++rank) {
    if (auto silence = silence_of(rank)) return silence;
  }
  // A rank that has gone quiet will soon be named for its silence, which is a better message than a stall.
  const auto quiet = [&](const Rank& rank) { return rank.silent_seconds > timeout_seconds_ / 2; };
  if (stalled_seconds_ <= timeout_seconds_ || std::ranges::any_of(ranks_, quiet)) return std::nullopt;

  const bool all_wait = std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.activity.waiting; });
  std::string message = fmt::format("no progress for {:g} s (hardware.timeout_seconds):", timeout_seconds_);
  for (int rank = 0; rank < count; ++rank) {
    const Activity& activity = ranks_[rank].activity;
    if (all_wait || !activity.waiting) message += fmt::format(" {} was {};", name_of(rank), activity.doing);
  }
  return message + (all_wait ? " a GPU or a link has stopped, or needs a higher limit"
                             : " raise the limit if that can be so slow");
}

}  // namespace pptrain
