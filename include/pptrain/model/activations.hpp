#pragma once

#include "pptrain/model/linear.hpp"

namespace pptrain {

/// The activations that take no product to make again. Layers that do not keep them share one set.
struct CheapActivations {
  CheapActivations(const Placement& place, Purpose purpose);

  Tensor attention_input;  ///< [tokens, hidden], normalized
  Tensor mlp_input;        ///< [MLP tokens, hidden], normalized
  Tensor gated;            ///< [MLP tokens, intermediate]
};

/// What a layer's backward pass needs besides its input. That pass overwrites it. What a model has no use for is empty.
struct Activations {
  Activations(const Placement& place, Purpose purpose, const CheapActivations& cheap);
  Activations top(int64_t rows) const;

  LinearInput attention_input;
  Tensor raw_qkv;           ///< [tokens, qkv width], before the heads' norm
  Tensor qkv;               ///< [tokens, qkv width], rotated
  Tensor log_sum_exp;       ///< [query heads, tokens]
  LinearInput attended;     ///< [tokens, query width]
  Tensor attention_branch;  ///< [tokens, hidden], before its norm
  Tensor middle;            ///< [tokens, hidden], the residual after attention
  LinearInput mlp_input;
  Tensor gate_up;  ///< [MLP tokens, 2 * intermediate]
  LinearInput gated;
  Tensor mlp_branch;  ///< [MLP tokens, hidden], before its norm
};

}  // namespace pptrain
