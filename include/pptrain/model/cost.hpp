#pragma once

// The work of the model's operations. The planner turns it into time, and `bench` into each operation's floor.

#include <cstdint>
#include <string_view>
#include <vector>

namespace pptrain {

/// What bounds an operation's arithmetic.
enum class Arithmetic : uint8_t { matmul, int8_matmul, attention };

struct OperationCost {
  std::string_view label;  ///< as in a Profile
  double bytes = 0;        ///< that it must read and write
  double flops = 0;
  Arithmetic arithmetic = Arithmetic::matmul;
  double launches = 1;
  bool grouped = false;  ///< a grouped GEMM, which is slower than the library's
};

using Costs = std::vector<OperationCost>;
inline Costs& operator+=(Costs& costs, const Costs& more) {
  costs.insert(costs.end(), more.begin(), more.end());
  return costs;
}
inline Costs operator+(Costs costs, const Costs& more) { return costs += more; }

/// One micro-batch, as far as its cost depends on it.
struct CostBasis {
  double tokens = 0;
  double example_length = 0;
  double targets = 0;
  double element_bytes = 0;  ///< of an activation
  bool int8_matmul = false;
  double dequantized_bytes = 0;  ///< scratch for a slice of weights

  /// Of `width` activations for each token.
  double bytes(double width) const { return tokens * width * element_bytes; }
};

struct BlockCost {
  Costs forward;
  Costs backward;
  Costs recompute;  ///< what recomputation adds to the backward pass

  BlockCost operator+(const BlockCost& other) const {
    return {forward + other.forward, backward + other.backward, recompute + other.recompute};
  }
};

}  // namespace pptrain
