#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pptrain/base/activity.hpp"

namespace pptrain {

/// Decides from the ranks' reports whether the job hangs, and whose fault that is.
class Liveness {
 public:
  Liveness(std::vector<std::string> hosts, double timeout_seconds);

  void report(int rank, const Activity& activity);
  void pass_time(double seconds);

  /// "rank 2 on node7"
  std::string name_of(int rank) const;
  std::optional<std::string> silence_of(int rank, double grace_seconds = 0) const;
  std::optional<std::string> absence_of(int rank, double seconds) const;
  /// A rank that waits is fine as long as any other gets work done.
  std::optional<std::string> verdict() const;

 private:
  struct Rank {
    Activity activity;
    double silent_seconds = 0;
  };

  std::vector<std::string> hosts_;
  double timeout_seconds_;
  std::vector<Rank> ranks_;
  double stalled_seconds_ = 0;
};

}  // namespace pptrain
