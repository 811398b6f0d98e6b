#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "pptrain/base/expect.hpp"

namespace pptrain {

/// The config, data, model or machine cannot be used. The message gives the cause and the remedy.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A signal has stopped the job, and all that it had done is saved.
class Stopped : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};
inline constexpr int stopped_status = 75;  // EX_TEMPFAIL
inline constexpr std::string_view nothing_to_save = "there was nothing new to save. The same command continues";

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(fmt::format(format, std::forward<Args>(args)...));
}

/// For what goes wrong after a job was accepted.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

inline int exit_status_of(const std::exception& error) {
  if (dynamic_cast<const Stopped*>(&error)) return stopped_status;
  return dynamic_cast<const Refusal*>(&error) ? 2 : 1;
}

}  // namespace pptrain
