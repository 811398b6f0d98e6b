#include "pptrain/plan/machines.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <regex>
#include <sstream>

#include "pptrain/base/error.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {
namespace {

constexpr int most_gpus = 1024;

// Hopper's shares are those of an H200: of its matmuls as timed, and else of the prototypes that the kernels follow.
// Other cards' shares are assumed, with int8's gain from published GEMM timings: GeForce cards halve their 16-bit rate
// when they sum in f32, so they gain more.
constexpr Efficiency hopper{.matmul = 0.87, .int8_matmul = 1.44, .attention = 0.33, .memory = 0.8, .grouped = 0.38};
constexpr Efficiency geforce{.matmul = 0.8, .int8_matmul = 2.24, .attention = 0.45, .memory = 0.8};
constexpr Efficiency professional{.matmul = 0.8, .int8_matmul = 1.28, .attention = 0.45, .memory = 0.8};
constexpr Efficiency cpu{.matmul = 0.8, .int8_matmul = 1.6, .attention = 0.45, .memory = 0.8};

struct Card {
  std::string_view name;
  const char* in_driver;  ///< a pattern; the first card that matches counts
  int architecture;
  double gibibytes;  ///< that CUDA offers on Linux, which is less than the box says
  Speed speed;
};

constexpr std::array<Card, 20> cards{{{"rtx3060", "RTX 3060", 86, 11.6, {25e12, 360e9, geforce}},
                                      {"rtx3090", "RTX 3090", 86, 23.55, {71e12, 936e9, geforce}},
                                      {"rtx4060ti-16gb", "RTX 4060 Ti", 89, 15.55, {44e12, 288e9, geforce}},
                                      {"rtx4070ti-super", "RTX 4070 Ti SUPER", 89, 15.55, {88e12, 672e9, geforce}},
                                      {"rtx4080", "RTX 4080", 89, 15.55, {97e12, 717e9, geforce}},
                                      {"rtx4090", "RTX 4090", 89, 23.5, {165e12, 1008e9, geforce}},
                                      {"rtx5060ti-16gb", "RTX 5060 Ti", 120, 15.45, {47e12, 448e9, geforce}},
                                      {"rtx5070ti", "RTX 5070 Ti", 120, 15.45, {88e12, 896e9, geforce}},
                                      {"rtx5080", "RTX 5080", 120, 15.45, {113e12, 960e9, geforce}},
                                      {"rtx5090", "RTX 5090", 120, 31.35, {210e12, 1792e9, geforce}},
                                      {"t4", "Tesla T4", 75, 14.55, {65e12, 320e9, professional}},
                                      {"l4", "NVIDIA L4$", 89, 22, {121e12, 300e9, professional}},
                                      {"l40s", "L40S", 89, 44.3, {362e12, 864e9, professional}},
                                      {"a10", "NVIDIA A10$", 86, 22, {125e12, 600e9, professional}},
                                      {"a6000", "RTX A6000", 86, 47.4, {155e12, 768e9, professional}},
                                      {"rtx-pro-6000", "RTX PRO 6000", 120, 94.9, {504e12, 1792e9, professional}},
                                      {"a100-80gb", "A100.*80GB", 80, 79.1, {312e12, 1935e9, professional}},
                                      {"a100", "A100(?!0)", 80, 39.35, {312e12, 1555e9, professional}},
                                      {"h100", "H100", 90, 79.1, {989e12, 3350e9, hopper}},
                                      {"h200", "H200", 90, 139.7, {989e12, 4800e9, hopper}}}};

/// For a card that the table lacks. On a new architecture, int8 gains nothing until that is known.
Efficiency efficiency_of(int architecture) {
  const auto* alike = std::ranges::find(cards, architecture, &Card::architecture);
  if (alike != cards.end()) return alike->speed.efficiency;
  return {geforce.matmul, geforce.matmul, geforce.attention, geforce.memory};
}

/// So that "3090", "RTX 3090" and "rtx3090" are one name.
std::string plain(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) letters += static_cast<char>(std::tolower(letter));
  }
  return std::regex_replace(letters, std::regex("^(nvidia|geforce|tesla|rtx)+"), "");
}

RankDevice read_card(const std::string& text) {
  const auto* named = std::ranges::find(cards, plain(text), [](const Card& card) { return plain(card.name); });
  if (named != cards.end()) return {std::llround(named->gibibytes * gibibyte), named->speed, {}, named->architecture};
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
  if (device == DeviceKind::cpu) return {120e9, 10e9, cpu};
  if (speeds_known()) return *ranks[rank].speed;
  Speed speed = *speed_of_card("RTX 4090");
  speed.efficiency = efficiency_of(ranks[rank].architecture);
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
