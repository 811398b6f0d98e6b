#pragma once

#include "pptrain/core/layout.hpp"
#include "pptrain/model/linear.hpp"

namespace pptrain {

/// The activations that take no product to make again. Layers that do not keep them share one set.
struct CheapActivations {
  CheapActivations(const Placement& place, Purpose purpose);

  Operand attention_input;  ///< [tokens, hidden], normalized
  Operand mlp_input;        ///< [MLP tokens, hidden], normalized
  Operand gated;            ///< [MLP tokens, intermediate]
};

/// What a layer's backward pass needs besides its input. That pass overwrites it.
struct Activations {
  Activations(const Placement& place, Purpose purpose, const CheapActivations& cheap);
  Activations top(int64_t rows) const;

  LinearInput attention_input;
  Tensor qkv;            ///< [tokens, qkv width], rotated
  Tensor log_sums;       ///< [query heads, tokens]
  LinearInput attended;  ///< [tokens, query width]
  Tensor middle;         ///< [tokens, hidden], the residual after attention
  LinearInput mlp_input;
  Tensor gate_up;  ///< [MLP tokens, 2 * intermediate]
  LinearInput gated;
};

class DecoderLayer {
 public:
  DecoderLayer(const Placement& place, AdapterStore& store, int index);

  int index() const { return index_; }
  void load(const Loader& loader) const;

  void forward(const Pass& pass, const Tensor& input, const Activations& saved, const Tensor& output) const;
  /// Turns `gradient` from the output's into the input's, and first makes again what `saved` did not retain.
  /// The model's first layer leaves out what only the input's gradient would need.
  void backward(const Pass& pass, const Tensor& input, const Activations& saved, Retention retention,
                const Operand& gradient) const;

 private:
  struct MlpSlice;
  static std::vector<MlpSlice> mlp_slices(const Pass& pass, const Activations& saved);

  Pending attention_forward(const Pass& pass, const Tensor& input, const Activations& saved) const;
  void attention_backward(const Pass& pass, const Tensor& input, const Activations& saved,
                          const Operand& gradient) const;
  void mlp_to_gate(const MlpSlice& slice, const Tensor& input, const Pending& attention_branch) const;
  void mlp_backward(const MlpSlice& slice, const Operand& gradient) const;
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
