#include "machine.hpp"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>

namespace gpusim {
namespace {

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

std::vector<Card> installed_cards() {
  const std::string described = setting("GPUSIM_CARDS", "8*86:24576");
  std::vector<Card> cards;
  for (const std::string& item : split(described == "none" ? "" : described)) {
    const size_t star = item.find('*');
    std::istringstream numbers(item.substr(star + 1));
    int architecture = 0;
    int64_t total = 0;
    int64_t foreign = 0;
    char colon = 0;
    numbers >> architecture >> colon >> total >> colon >> foreign;
    for (int count = star == std::string::npos ? 1 : std::stoi(item); count > 0; --count) {
      cards.push_back({static_cast<int>(cards.size()), architecture, total << 20U, foreign << 20U});
    }
  }
  return cards;
}

void write_report() {
  const Counters& c = counters();
  std::string kernels;
  for (const auto& [name, traffic] : c.by_kernel) {
    kernels += fmt::format(R"({}"{}": {{"launches": {}, "bytes": {}}})", kernels.empty() ? "" : ", ", name,
                           traffic.launches, traffic.bytes);
  }
  std::ofstream(fmt::format("{}.{}", setting("GPUSIM_REPORT"), setting("OMPI_COMM_WORLD_RANK", "0"))) << fmt::format(
      R"({{"peak_bytes": {}, "allocations": {}, "launches_before_last_allocation": {}, )"
      R"("launches": {}, "host_waits": {}, "transfers": {}, "kernels": {{{}}}}})",
      c.peak_bytes, c.allocations, c.launches_before_last_allocation, c.launches, c.host_waits, c.transfers, kernels);
}

}  // namespace

std::string setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value ? value : fallback;
}

const std::vector<Card>& visible_cards() {
  static const std::vector<Card> visible = [] {
    std::vector<Card> installed = installed_cards();
    if (!std::getenv("CUDA_VISIBLE_DEVICES")) return installed;
    // As in CUDA, the list ends at the first entry that names no card.
    std::vector<Card> chosen;
    for (const std::string& item : split(setting("CUDA_VISIBLE_DEVICES"))) {
      size_t number = 0;
      if (!(std::istringstream(item) >> number) || number >= installed.size()) break;
      chosen.push_back(installed[number]);
    }
    return chosen;
  }();
  return visible;
}

int& current_card_index() {
  static int index = 0;
  return index;
}

const Card& current_card() { return visible_cards().at(current_card_index()); }

bool dry() {
  static const bool is_dry = setting("GPUSIM_DRY") == "1";
  return is_dry && counters().peak_bytes > int64_t{64} << 20U;  // the start-up checks need their results
}

std::mt19937& random_source() {
  static std::mt19937 source(std::stoi(setting("GPUSIM_SEED", "0")));
  return source;
}

Counters& counters() {
  static Counters& all = []() -> Counters& {
    if (!setting("GPUSIM_REPORT").empty()) std::atexit(write_report);
    return *new Counters;  // it must outlast the report
  }();
  return all;
}

const char*& running() {
  static const char* name = "host code";
  return name;
}

// Signal handlers call it, so it only writes.
void report_fault(const char* message) {
  for (const char* part : {"gpusim: fault in ", running(), ": ", message, "\n"}) {
    if (write(STDERR_FILENO, part, std::strlen(part)) < 0) break;
  }
  _exit(fault_status);
}

}  // namespace gpusim
