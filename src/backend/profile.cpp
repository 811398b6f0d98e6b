#include "pptrain/backend/profile.hpp"

#include <exception>

namespace pptrain {

Profile::Profile(Backend& backend, Detail detail) : backend_(backend), detail_(detail), start_(backend.stamp()) {
  backend.profile = this;
}

std::vector<TimedPass> Profile::passes() const {
  backend_.finish();
  std::vector<TimedPass> timed;
  timed.reserve(passes_.size());
  for (const auto& [name, begin, end] : passes_) timed.push_back({name, begin() - start_(), end() - start_()});
  return timed;
}

std::map<std::string, LabelTime> Profile::operations() const {
  backend_.finish();
  std::map<std::string, LabelTime> times;
  std::vector<LabelTime*> open;
  double before = 0;
  for (const auto& [label, time] : marks_) {
    const double now = time();
    if (!open.empty()) open.back()->seconds += now - before;
    before = now;
    if (label.empty()) {
      open.pop_back();
    } else {
      ++open.emplace_back(&times[std::string(label)])->calls;
    }
  }
  return times;
}

PassScope::PassScope(Backend& backend, const std::string& name) : backend_(backend) {
  backend.name_range(name);
  if (backend.profile) backend.profile->passes_.push_back({name, backend.stamp(), {}});
}

// Neither of these takes a timestamp during unwinding: a failed device would throw again, and hide the first error.

PassScope::~PassScope() noexcept(false) {
  if (backend_.profile && std::uncaught_exceptions() == 0) backend_.profile->passes_.back().end = backend_.stamp();
  backend_.name_range("");
}

void ProfileScope::mark(std::string_view label) const {
  Profile* profile = backend_.profile;
  if (profile && profile->detail_ == Profile::Detail::operations && std::uncaught_exceptions() == 0)
    profile->marks_.push_back({label, backend_.stamp()});
}

}  // namespace pptrain
