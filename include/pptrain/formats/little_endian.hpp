#pragma once

#include <array>
#include <bit>
#include <string>

namespace pptrain {

static_assert(std::endian::native == std::endian::little, "the files that pptrain reads and writes are little-endian");

template <class Number>
std::string little_endian(Number value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  return {bytes.begin(), bytes.end()};
}

}  // namespace pptrain
