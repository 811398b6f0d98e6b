#pragma once

#include <cstdint>
#include <vector>

namespace pptrain {

struct Example {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
};

}  // namespace pptrain
