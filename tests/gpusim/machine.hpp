#pragma once

// The machine that the simulator presents. README.md lists its environment variables.

#include <fmt/format.h>

#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace gpusim {

struct Card {
  int number;  ///< on the machine, whatever CUDA_VISIBLE_DEVICES says
  int architecture;
  int64_t total_bytes;
  int64_t foreign_bytes;  ///< held by other processes
};

std::string setting(const char* name, const char* fallback = "");
const std::vector<Card>& visible_cards();
/// Set by cudaSetDevice.
int& current_card_index();
const Card& current_card();
/// Kernels and copies do nothing, so that a job of any size runs for its memory and its schedule.
bool dry();
std::mt19937& random_source();

/// What is written to GPUSIM_REPORT when the process ends.
struct Counters {
  int64_t peak_bytes = 0;
  int64_t allocations = 0;
  int64_t launches_before_last_allocation = 0;
  int64_t launches = 0;
  int64_t host_waits = 0;
  int64_t transfers = 0;

  /// Each tensor that a launch is given counts once, or twice if it is updated in place.
  struct Traffic {
    int64_t launches = 0;
    int64_t bytes = 0;
  };
  std::map<std::string, Traffic> by_kernel;
  int64_t bytes_of_next_launch = 0;
};
Counters& counters();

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
