#pragma once

#include "pptrain/backend/operations.hpp"
#include "rows.hpp"

namespace pptrain::cpu {

/// One row under a norm.
class NormedRow {
 public:
  NormedRow(const Row& input, const Norm& norm, int64_t weight_row = 0)
      : input_(input),
        weight_(row_of(norm.weight, weight_row)),
        centered_(norm.centered),
        mean_(centered_ ? input.mean() : 0),
        inverse_(1.0F / std::sqrt((input - mean_).square().mean() + norm.epsilon)) {}

  void forward(Row output) const { output = (input_ - mean_) * inverse_ * weight_; }

  /// The two gradients may be the same memory.
  void backward(const Row& output_gradient, Row input_gradient, Write write) const {
    const auto normalized = (input_ - mean_) * inverse_;
    const auto weighted = output_gradient * weight_;
    const float along_input = (weighted * normalized).mean();
    const float along_ones = centered_ ? weighted.mean() : 0;
    const auto gradient = (weighted - along_ones - normalized * along_input) * inverse_;
    write == Write::add ? input_gradient += gradient : input_gradient = gradient;
  }

 private:
  Row input_;
  Row weight_;
  bool centered_;
  float mean_;
  float inverse_;
};

}  // namespace pptrain::cpu
