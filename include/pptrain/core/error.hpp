#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "pptrain/core/expect.hpp"

namespace pptrain {

/// The config, data, model or machine cannot be used. The message gives the cause and the remedy.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(fmt::format(format, std::forward<Args>(args)...));
}

/// For what goes wrong after a job was accepted.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

inline int exit_status_of(const std::exception& error) { return dynamic_cast<const Refusal*>(&error) ? 2 : 1; }

}  // namespace pptrain
