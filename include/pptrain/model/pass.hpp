#pragma once

#include <optional>

#include "pptrain/backend/profile.hpp"
#include "pptrain/model/int8_choice.hpp"
#include "pptrain/model/placement.hpp"

namespace pptrain {

class Adapter;
struct DecodedRows;
struct LinearScratch;
class RopeTables;

/// What the caller of a stage chooses for a pass.
struct PassOptions {
  const Adapter* adapter = nullptr;  ///< null for the frozen model alone
  bool dropout = false;
  std::span<const uint8_t> int8_choice{};  ///< as Int8Choice; empty if all matmuls are exact
};

/// Each matmul runs both ways. Its int8 error in the first `rows` is noted, and the exact result counts.
struct Int8Calibration {
  std::span<double> errors;  ///< indexed like an Int8Choice
  int64_t rows = 0;

  void note(size_t matmul, Direction direction, double error) const {
    double& worst = errors[int8_entry(matmul, direction)];
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
};

/// One micro-batch on its way through a range of layers.
struct Pass {
  Backend& backend;
  const LinearScratch& scratch;
  const RopeTables& rope_tables;
  PassOptions options;
  int slot;  ///< which of the saved activations are this micro-batch's
  Tensor positions;
  Tensor long_rope_rows;
  Tensor token_keys;
  bool has_backward = false;
  const DecodedRows* decoded = nullptr;  ///< when generating, with the layers' caches
  std::optional<Int8Calibration> calibration{};
  int64_t first_row = 0;  ///< of a part of the micro-batch

  int64_t rows() const { return positions.columns; }
  Pass part(int64_t first, int64_t count) const {
    Pass part = *this;
    for (Tensor* list : {&part.positions, &part.long_rope_rows, &part.token_keys})
      *list = list->column_range(first, count);
    part.first_row += first;
    return part;
  }
  std::vector<Pass> slices(int64_t most_rows) const {
    std::vector<Pass> all;
    for (int64_t first = 0; first < rows(); first += most_rows)
      all.push_back(part(first, std::min(most_rows, rows() - first)));
    return all;
  }
  /// A part's share of what the whole micro-batch has.
  Tensor rows_in(const Tensor& all) const { return all.row_range(first_row, rows()); }
  /// The start of a buffer, as one row of `width` for each token.
  Tensor view(const Tensor& buffer, int64_t width) const { return buffer.reshaped(rows(), width); }
  Tensor operator[](const SavedTensor& saved) const { return saved.empty() ? Tensor{} : saved.whole(slot).top(rows()); }
  /// The backend, for one call that a profile lists under `label`.
  ProfileScope as(std::string_view label) const { return {backend, label}; }
  void measure(const MatmulInput& input) const {
    if (!input.absmax.empty()) as(labels::quantize_input)->measure_input(input);
  }
};

}  // namespace pptrain
