#pragma once

#include <bit>
#include <cstdint>

namespace gpusim {

inline float from_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16U); }

}  // namespace gpusim
