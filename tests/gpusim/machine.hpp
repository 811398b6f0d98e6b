#pragma once

// The machine that the simulator presents. README.md lists its environment variables.

#include <cstdint>
#include <optional>
#include <random>
#include <string>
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
std::optional<int64_t> pretended_host_bytes();
std::mt19937& random_source();

}  // namespace gpusim
