#pragma once

#include "pptrain/model/linear.hpp"

namespace pptrain {

/// What a layer's backward pass needs besides its input. That pass overwrites it.
struct Activations {
  Activations(const Placement& place, Purpose purpose);
  Activations top(int64_t rows) const;

  LinearInput attention_input;  ///< [tokens, hidden], normalized
  Tensor qkv;                   ///< [tokens, qkv width], rotated
  Tensor log_sums;              ///< [query heads, tokens]
  LinearInput attended;         ///< [tokens, query width]
  Tensor middle;                ///< [tokens, hidden], the residual after attention
  LinearInput mlp_input;        ///< [tokens, hidden], normalized
  Tensor gate_up;               ///< [tokens, 2 * intermediate]
  LinearInput gated;            ///< [tokens, intermediate]
};

class DecoderLayer {
 public:
  DecoderLayer(const Placement& place, AdapterStore& store, int index);

  int index() const { return index_; }
  void load(const Loader& loader) const;

  void forward(const Pass& pass, const Tensor& input, const Activations& saved, const Tensor& output) const;
  /// Fills `saved` as forward does, without the last product.
  void recompute(const Pass& pass, const Tensor& input, const Activations& saved) const;
  /// Turns `gradient` from the output's into the input's. The first layer leaves out what only that would need.
  void backward(const Pass& pass, const Tensor& input, const Activations& saved, const Operand& gradient) const;

 private:
  void forward_to_gate(const Pass& pass, const Tensor& input, const Activations& saved) const;
  Attention attention(const Pass& pass, const Activations& saved) const;
  Rotation rotation(const Pass& pass) const { return {heads_, pass.positions, pass.scratch.rope_table}; }

  int index_;
  HeadShape heads_;
  RmsNorm attention_norm_;
  RmsNorm mlp_norm_;
  Linear qkv_;
  Linear output_;
  Linear gate_up_;
  Linear down_;
};

RmsNorm take_norm(const Placement& place);

}  // namespace pptrain
