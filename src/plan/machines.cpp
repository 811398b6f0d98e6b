#include "pptrain/plan/machines.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <regex>
#include <sstream>

#include "pptrain/base/error.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {
namespace {

constexpr int most_gpus = 1024;

struct Card {
  std::string_view name;
  const char* in_driver;  ///< a pattern; the first card that matches counts
  int architecture;
  int64_t gibibytes;
  Speed speed;  ///< 16 bits with 32-bit sums, dense
};

constexpr std::array<Card, 9> cards{{{"rtx3060", "RTX 3060", 86, 12, {25e12, 360e9}},
                                     {"rtx3090", "RTX 3090", 86, 24, {71e12, 936e9}},
                                     {"rtx4090", "RTX 4090", 89, 24, {165e12, 1008e9}},
                                     {"rtx5090", "RTX 5090", 120, 32, {210e12, 1792e9}},
                                     {"t4", "Tesla T4", 75, 15, {65e12, 320e9}},
                                     {"a100-80gb", "A100.*80GB", 80, 80, {312e12, 1935e9}},
                                     {"a100", "A100(?!0)", 80, 40, {312e12, 1555e9}},
                                     {"h100", "H100", 90, 80, {989e12, 3350e9}},
                                     {"h200", "H200", 90, 139, {989e12, 4800e9}}}};

/// From published timings of int8 against bf16 products; sm_75 counts like the A100, whose peaks have the same ratio.
/// Other architectures get no gain until one is known.
double int8_gain_of(int architecture) {
  static const std::map<int, double> gains{{75, 1.6}, {80, 1.6}, {86, 2.8}, {89, 2.8}, {90, 1.6}, {120, 2.8}};
  return gains.contains(architecture) ? gains.at(architecture) : 1;
}

std::string plain(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

RankDevice read_card(const std::string& text) {
  const auto* named = std::ranges::find(cards, plain(text) == "teslat4" ? "t4" : plain(text),
                                        [](const Card& card) { return plain(card.name); });
  if (named != cards.end()) return {named->gibibytes * gibibyte, named->speed, {}, named->architecture};
  if (const auto bytes = parse_bytes(text)) return {*bytes, std::nullopt, {}};
  std::vector<std::string_view> names;
  names.reserve(cards.size());
  for (const Card& card : cards) names.push_back(card.name);
  refuse("--gpus: \"{}\" is neither a size such as 24GiB nor one of {}", text, fmt::join(names, ", "));
}

}  // namespace

bool Machines::speeds_known() const {
  return std::ranges::all_of(ranks, [](const RankDevice& rank) { return rank.speed.has_value(); });
}

Speed Machines::speed_of(int rank) const {
  Speed speed = device == DeviceKind::cpu ? Speed{120e9, 10e9} : *speed_of_card("RTX 4090");
  if (speeds_known()) speed = *ranks[rank].speed;
  speed.int8_gain = device == DeviceKind::cpu ? 2 : int8_gain_of(ranks[rank].architecture);
  return speed;
}

DType Machines::precision(std::optional<DType> wanted) const {
  const bool has_bf16 = std::ranges::all_of(ranks, [](const RankDevice& rank) { return rank.architecture >= 80; });
  const DType native = device == DeviceKind::cpu ? DType::f32 : (has_bf16 ? DType::bf16 : DType::f16);
  if (!wanted || wanted == native || (wanted == DType::f16 && device == DeviceKind::cuda))
    return wanted.value_or(native);
  refuse(R"(model.precision is "{}", but {} computes in {}. Set it to "auto")", name_of(*wanted),
         device == DeviceKind::cpu ? "the CPU" : (has_bf16 ? "the GPU" : "a card before sm_80"), name_of(native));
}

std::optional<Speed> speed_of_card(std::string_view name) {
  for (const Card& card : cards) {
    if (std::regex_search(name.begin(), name.end(), std::regex(card.in_driver))) return card.speed;
  }
  return std::nullopt;
}

Machines describe_machines(const std::string& gpus, int nodes, std::optional<int64_t> host_bytes) {
  Machines machines{DeviceKind::cuda, {}, {}};
  std::istringstream list(gpus);
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    int count = 0;
    const char* end = std::from_chars(item.data(), item.data() + item.size(), count).ptr;
    const bool counted = end != item.data() && std::tolower(*end) == 'x';
    if (!counted) count = 1;
    if (count < 1 || count > most_gpus - std::ssize(machines.ranks)) refuse("--gpus: give 1 to {} cards", most_gpus);
    machines.ranks.insert(machines.ranks.end(), count, read_card(counted ? end + 1 : item));
  }
  const int count = static_cast<int>(machines.ranks.size());
  if (count == 0) refuse("--gpus: list the cards, as in 2x24GiB,1x12GiB");
  if (nodes < 1 || count % nodes != 0)
    refuse("--nodes: {} cards cannot be dealt out evenly over {} nodes", count, nodes);
  for (int rank = 0; rank < count; ++rank) {
    machines.ranks[rank].host = fmt::format("node {}", rank / (count / nodes));
    if (host_bytes) machines.host_bytes[machines.ranks[rank].host] = *host_bytes;
  }
  return machines;
}

}  // namespace pptrain
