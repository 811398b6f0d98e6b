#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <random>

#include "../fuzz/memory_files.hpp"
#include "../fuzz/refusals.hpp"

namespace pptrain::testing {

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

inline int between(std::mt19937& chance, int least, int most) {
  return least + static_cast<int>(chance() % (most - least + 1));
}

}  // namespace pptrain::testing
