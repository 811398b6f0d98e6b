#pragma once

// Inputs and references that the checks of the operations between the GEMMs share.

#include "trial.hpp"

namespace pptrain {

/// Dropout over random tokens.
struct RandomDropout {
  RandomDropout(Trial& trial, int64_t rows, int64_t columns);

  Matrix apply(const DropoutMask& mask, const Matrix& values) const;

  std::vector<int32_t> keys;
  DropoutContext context;
};
DropoutMask random_mask(Trial& trial);

struct DeltaCase {
  int64_t rank;
  int64_t first_column;
  int64_t columns;
  bool masked = false;
};

struct EpilogueCase {
  std::vector<DeltaCase> deltas;
  bool has_bias = false;
  bool has_gradients = false;
};
/// A bias, and deltas of any rank that overlap: what only a GPU's general kernels take.
EpilogueCase awkward_epilogue(int64_t columns);
/// Thin deltas for the first and the last strip.
EpilogueCase forward_epilogue(int64_t columns);
/// Masked, there is a delta for each rank; else they are one.
EpilogueCase backward_epilogue(int64_t columns, const std::vector<int64_t>& ranks, bool masked);

/// An Epilogue with int8 accumulators, and the result that it stands for.
class RandomEpilogue {
 public:
  RandomEpilogue(Trial& trial, int64_t rows, int64_t columns, const EpilogueCase& shape, double size = 1);

  void check_gradients(Trial& trial, const Matrix& forward_input) const;

  Epilogue epilogue;
  Matrix result;

 private:
  RandomDropout dropout_;
  std::vector<std::pair<Matrix, Matrix>> lows_and_gradients_;
};

/// A norm of each row, in double precision.
class NormReference {
 public:
  static constexpr float epsilon = 1e-3F;

  /// Row i takes row i % period of the weights, and passes unchanged if there is none.
  NormReference(const Matrix& input, Matrix weights, bool centered, int64_t period = 1);

  Matrix forward() const;
  Matrix backward(const Matrix& incoming) const;
  /// [1, rows]
  Matrix inverse_rms() const;

 private:
  bool passes(int64_t row) const { return row % period_ >= weights_.rows; }
  double weight(int64_t row, int64_t column) const { return passes(row) ? 1 : weights_(row % period_, column); }
  Matrix centred(const Matrix& values) const;

  Matrix input_;
  Matrix weights_;
  bool centered_;
  int64_t period_;
  Matrix centred_;
  Matrix variance_;
};

Matrix sum_of(const Matrix& a, const Matrix& b);
/// [1, rows]
Matrix row_dots(const Matrix& a, const Matrix& b);

/// Whether a norm of that width can be folded here.
bool folds(const Trial& trial, int64_t columns);
/// With an absmax, if its width allows int8.
MatmulInput int8_input(Trial& trial, const Tensor& values);
/// With dots too, where a norm could be folded.
MatmulInput int8_gradient(Trial& trial, const Tensor& values, const Tensor& forward_result);
/// An operation must leave what gives the same codes and lists as measuring its values would.
void check_measured(Trial& trial, std::string_view what, const MatmulInput& written);

}  // namespace pptrain
