#pragma once

#include <fmt/format.h>

#include <utility>

namespace gpusim {

/// What runs now, for the message of a fault.
const char*& running();
constexpr int fault_status = 70;
[[noreturn]] void report_fault(const char* message);

/// Ends the process: the code did something that a GPU would not forgive.
template <class... Args>
[[noreturn]] void fault(fmt::format_string<Args...> format, Args&&... args) {
  report_fault(fmt::format(format, std::forward<Args>(args)...).c_str());
}

}  // namespace gpusim
