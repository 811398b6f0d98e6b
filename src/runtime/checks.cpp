#include "pptrain/runtime/checks.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {

bool Checks::run(const std::string& topic, const std::function<void()>& check) {
  note_progress("checking the " + topic);
  try {
    check();
  } catch (const std::exception& error) {
    reject(error.what());
  }
  std::string packed;
  for (const auto& [level, text] : std::exchange(own_, {}))
    packed += fmt::format("{}{}{}", static_cast<int>(level), text, '\0');

  bool passed = true;
  const std::vector<std::string> all = world_.all_gather(packed);
  for (int rank = 0; rank < world_.size(); ++rank) {
    std::istringstream entries(all[rank]);
    for (std::string entry; std::getline(entries, entry, '\0');) {
      const Finding found{static_cast<Finding::Level>(entry[0] - '0'), topic, entry.substr(1), {}};
      const auto known = std::ranges::find(findings_, found.text, &Finding::text);
      (known == findings_.end() ? findings_.emplace_back(found) : *known).ranks.push_back(rank);
      passed = passed && found.level != Finding::Level::failure;
    }
  }
  return passed;
}

std::string Checks::finders_of(const Finding& finding) const {
  const std::vector<int>& ranks = finding.ranks;
  if (std::ssize(ranks) == world_.size()) return {};
  if (ranks.size() == 1) return fmt::format("rank {} on {}", ranks[0], world_.hosts()[ranks[0]]);
  return fmt::format("ranks {}", fmt::join(ranks, ", "));
}

void Checks::enforce() const {
  for (const Finding& finding : findings_) {
    const std::string finders = finders_of(finding);
    const std::string message = finders.empty() ? finding.text : fmt::format("{}: {}", finders, finding.text);
    if (finding.level == Finding::Level::failure) refuse("{}", message);
    if (finding.level == Finding::Level::warning && world_.is_root()) log("pptrain: warning: {}", message);
  }
}

}  // namespace pptrain
