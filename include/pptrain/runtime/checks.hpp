#pragma once

#include <functional>

#include "pptrain/comm/world.hpp"

namespace pptrain {

struct Finding {
  enum class Level : uint8_t { ok, warning, failure };

  Level level;
  std::string topic;
  std::string text;        ///< of a warning or a failure, the cause and the remedy
  std::vector<int> ranks;  ///< that found the same
};

/// Runs checks on all ranks in step, and gives every rank the findings of all.
class Checks {
 public:
  explicit Checks(const World& world) : world_(world) {}

  /// `check` fails by throwing, which it must not do before its last exchange with other ranks.
  /// Returns whether it passed on every rank.
  bool run(const std::string& topic, const std::function<void()>& check);
  void note(std::string text) { own_.emplace_back(Finding::Level::ok, std::move(text)); }
  void warn(std::string text) { own_.emplace_back(Finding::Level::warning, std::move(text)); }
  void reject(std::string text) { own_.emplace_back(Finding::Level::failure, std::move(text)); }

  const std::vector<Finding>& findings() const { return findings_; }
  /// "rank 2 on node7", "ranks 0, 1", or nothing if all ranks found it.
  std::string finders_of(const Finding& finding) const;
  /// Prints the warnings, and refuses the job with the first failure.
  void enforce() const;

 private:
  const World& world_;
  std::vector<std::pair<Finding::Level, std::string>> own_;
  std::vector<Finding> findings_;
};

}  // namespace pptrain
