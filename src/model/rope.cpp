#include "pptrain/model/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pptrain {
namespace {

/// Slow waves are stretched by the whole factor, fast ones not at all, and those between in part.
double scaled(double frequency, const Llama3RopeScaling& scaling) {
  const double turns = scaling.original_length * frequency / (2 * std::numbers::pi);
  if (turns >= scaling.high_frequency_factor) return frequency;
  if (turns <= scaling.low_frequency_factor) return frequency / scaling.factor;
  const double kept =
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor);
  return std::lerp(frequency / scaling.factor, frequency, kept);
}

}  // namespace

std::vector<float> rope_table(const RopeSpec& rope, int head_size, int64_t positions) {
  const int half = head_size / 2;
  std::vector<float> table(positions * head_size);
  for (int pair = 0; pair < half; ++pair) {
    const double plain = std::pow(rope.theta, -static_cast<double>(pair) / half);
    const auto frequency = static_cast<float>(rope.llama3 ? scaled(plain, *rope.llama3) : plain);
    for (int64_t position = 0; position < positions; ++position) {
      const float angle = static_cast<float>(position) * frequency;  // in fp32, as the model was trained
      table[position * head_size + pair] = std::cos(angle);
      table[position * head_size + half + pair] = std::sin(angle);
    }
  }
  return table;
}

}  // namespace pptrain
