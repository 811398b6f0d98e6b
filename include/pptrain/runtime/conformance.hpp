#pragma once

#include <vector>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

enum class Depth : uint8_t { quick, full };

struct Comparison {
  std::string name;
  double error = 0;  ///< the worst, relative to the value and the tensor's typical size; infinite for a NaN
  double bound = 0;

  bool passed() const { return error <= bound; }
};

/// Runs every operation against a plain reference in double precision: at one small size, or at many awkward ones.
std::vector<Comparison> check_conformance(Backend& backend, DType precision, Depth depth, uint64_t seed = 0);

}  // namespace pptrain
