#include "machine.hpp"

#include <sstream>

#include "counters.hpp"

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

std::optional<int64_t> pretended_host_bytes() {
  const std::string mebibytes = setting("GPUSIM_HOST_MIB");
  return mebibytes.empty() ? std::nullopt : std::optional<int64_t>(std::stoll(mebibytes) << 20U);
}

std::mt19937& random_source() {
  static std::mt19937 source(std::stoi(setting("GPUSIM_SEED", "0")));
  return source;
}

}  // namespace gpusim
