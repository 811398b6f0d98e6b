#pragma once

// Trained rows that stand in for some of the embedding's and the head's. The frozen tables never change, so the model
// without its adapter and the head's int8 codes stay valid. Matmuls with one-hot matrices pick the rows and sum their
// gradients, which needs no atomics.

#include "pptrain/model/parameter_store.hpp"

namespace pptrain {

/// As the store has them: padded with rows of zeros, for aligned matmuls.
ParameterSpec parameter_for_token_rows(const AdapterTensor& tensor);

class EmbeddingRows {
 public:
  EmbeddingRows(const Placement& place, std::span<const int32_t> trained_tokens, const Parameter& rows);

  /// `embedded` holds the frozen rows of `tokens`.
  void forward(Backend& backend, std::span<const int32_t> tokens, const Tensor& embedded) const;
  void backward(Backend& backend, std::span<const int32_t> tokens, const Tensor& gradient) const;

 private:
  Tensor upload_one_hot(Backend& backend, std::span<const int32_t> tokens) const;

  std::map<int32_t, int64_t> row_of_token_;
  Parameter rows_;
  float scale_;
  Tensor one_hot_;      ///< [tokens, trained rows]
  Tensor frozen_rows_;  ///< [1, tokens] i32: each row's own index, or -1 where its token is trained
};

/// Corrects the results of the frozen head by the difference between the trained rows and those that they replace.
class HeadRows {
 public:
  HeadRows(const Placement& place, const AdapterSpec& adapter, int64_t chunk_rows);

  void load(Backend& backend, const Tensor& head_weights) const;
  void add_to_logits(Backend& backend, const Parameter& rows, const Tensor& input, const Tensor& logits) const;
  /// The backward pass has two parts, since the frozen matmul between them overwrites the input with its gradient.
  void add_rows_gradient(Backend& backend, const Parameter& rows, const Tensor& input,
                         const Tensor& logits_gradient) const;
  void add_to_input_gradient(Backend& backend, const Parameter& rows, const Tensor& input_gradient) const;

 private:
  Tensor span_in(const Tensor& logits) const { return logits.column_range(first_token_, one_hot_.rows); }

  std::vector<int32_t> tokens_;
  int64_t first_token_;  ///< of an aligned span of the vocabulary that has all trained tokens
  float logit_scale_;
  Tensor one_hot_;   ///< [the span, trained rows]
  Tensor replaced_;  ///< [trained rows, hidden]
  Tensor picked_;    ///< [chunk, trained rows]: the change of their logits, or those logits' gradient
};

}  // namespace pptrain
