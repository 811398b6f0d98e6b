#pragma once

#include "pptrain/model/token_rows.hpp"

namespace pptrain {

/// The LoRA weights of one projection.
struct LoraProjection {
  int64_t first_output;  ///< in its matmul's result
  int64_t first_rank;    ///< its columns in the stacked A
  Parameter b;
  DropoutMask mask;
  Parameter magnitudes;  ///< under DoRA, [1, outputs] f32, since they start far from 0 and change little

  Tensor outputs_in(const Tensor& result) const { return result.column_range(first_output, b.value.rows); }
  Tensor ranks_in(const Tensor& stacked) const { return stacked.column_range(first_rank, b.value.columns); }
  LoraDelta delta(const Tensor& low_rank) const { return {ranks_in(low_rank), b.value, first_output}; }
};

/// The LoRA weights of the projections that are stacked in one matmul. Experts have theirs one below the other.
struct LoraWeights {
  Parameter a;  ///< [inputs, adapted projections * rank], so that it is laid out like a B
  std::vector<LoraProjection> projections;
  float scale = 0;
  Tensor gains;          ///< under DoRA, [1, outputs] f32
  Tensor inverse_norms;  ///< under DoRA, [1, outputs] f32

  bool has_dropout() const { return projections[0].mask.probability > 0; }
  bool has_magnitudes() const { return !gains.empty(); }
};

/// One adapter's weights for some layers. Its rows of the embedding go with the first layer, and the head's with the
/// last.
class Adapter {
 public:
  /// `index` is its place in ModelSetup::adapters().
  Adapter(const Placement& place, size_t index, std::span<const int> layers, bool optimizer_on_host);

  size_t index() const { return index_; }
  const ParameterStore& parameters() const { return parameters_; }
  /// Null unless it adapts that matmul of the tensor table.
  const LoraWeights* find(int matmul) const;
  /// Empty unless it trains such rows.
  const std::optional<EmbeddingRows>& embedding_rows() const { return embedding_rows_; }
  const Parameter& head_rows() const { return head_rows_; }
  /// Its matmuls then change nothing, and its token rows are zero.
  void clear(Backend& backend) const;

 private:
  size_t index_;
  ParameterStore parameters_;
  std::map<int, LoraWeights> by_matmul_;
  std::optional<EmbeddingRows> embedding_rows_;
  Parameter head_rows_;
};

/// Each of ModelSetup::adapters().
std::vector<Adapter> take_adapters(const Placement& place, std::span<const int> layers, bool optimizer_on_host);

/// PEFT's default: A uniform within 1 / sqrt(inputs), and B zero.
std::vector<float> initial_values(const AdapterTensor& tensor, uint64_t seed);

}  // namespace pptrain
