#pragma once

#include "pptrain/model/loader.hpp"
#include "pptrain/model/lora.hpp"
#include "pptrain/model/pass.hpp"

namespace pptrain {

/// In elements, the most that any of some linear layers needs of each buffer in LinearScratch.
struct LinearScratchSizes {
  int64_t whole_weights = 0;
  int64_t thinnest_slice = 0;  ///< of the weights
  int64_t input_or_result = 0;
  int64_t low_rank = 0;
  int64_t dropped = 0;
  int64_t normalized = 0;

  void cover(const LinearScratchSizes& other);
};

/// Buffers that all linear layers of a stage use in turn.
struct LinearScratch {
  LinearScratch(const Placement& place, const LinearScratchSizes& sizes, int64_t dequantized_bytes);

  MatmulScratch matmul;
  Tensor codes;  ///< of a matmul's input
  /// The lists of a MatmulInput. Those of the residual stream and its gradient are written by the block before.
  Tensor absmax;
  Tensor dots;
  Tensor residual_absmax;
  Tensor residual_inverse_rms;
  Tensor residual_gradient_absmax;
  Tensor normalized;  ///< a block's input after a norm that is not folded, and its gradient
  Tensor low_rank_gradient;
  Tensor dropped;
};

/// For experts, it has the matrices of all, one below the other.
FrozenMatrix take_frozen(LayerPlacement& place, const LinearSpec& spec, Quantization format);

/// Where a linear layer meets the residual stream.
enum class LinearRole : uint8_t { starts_block, within_block, ends_block };

/// One matmul with frozen weights, and the LoRA arithmetic of the projections that are stacked in it. It alone knows
/// whether the matmul runs in int8.
class Linear {
 public:
  /// It takes at most `rows` tokens at a time.
  Linear(LayerPlacement& place, const LinearSpec& spec, LinearRole role, int64_t rows);

  int64_t inputs() const { return frozen_.inputs(); }
  int64_t outputs() const { return frozen_.outputs(); }
  LinearScratchSizes scratch_sizes() const;
  void load(const Loader& loader) const;

  /// Under DoRA, after each change of the adapter.
  void refresh_gains(Backend& backend, const Adapter& adapter, const Tensor& scratch) const;
  /// To the norms that the last refresh found, so that the adapter starts by changing nothing.
  void reset_magnitudes(Backend& backend, const Adapter& adapter) const;

  bool is_adapted() const { return !low_rank_.empty(); }
  bool runs_in_int8(const Pass& pass, Direction direction) const {
    return pptrain::runs_in_int8(pass.options.int8_choice, matmul_, direction);
  }
  /// The most groups of ranks that an adapter has here.
  int64_t rank_groups() const;

  /// What the operation before must write, for `values` to be the input or the result's gradient.
  MatmulInput wanted(const Pass& pass, Direction direction, const Tensor& values) const;
  /// The same for `values` that no such operation has written.
  MatmulInput measured(const Pass& pass, Direction direction, const Tensor& values) const;

  /// Under a folded norm, it saves `inverse_rms`.
  Epilogue forward(const Pass& pass, const MatmulInput& input, const Tensor& result,
                   const Tensor& inverse_rms = {}) const;
  /// Saves what the backward pass needs, where the result is not needed.
  void prepare_backward(const Pass& pass, const Tensor& input) const;
  void add_adapter_gradients(const Pass& pass, const Tensor& input, const Tensor& result_gradient) const;
  /// The adapter's gradients are whole once the epilogue is applied. `input` is empty if the operation that applies it
  /// computes that anyway. `result_gradient` must be written as `wanted` says. `input_gradient` may be the input's
  /// memory.
  Epilogue backward(const Pass& pass, const Tensor& input, const Tensor& result_gradient,
                    const Tensor& input_gradient) const;

  /// With LoRA, but without measuring the input and applying the epilogue, which the operations around it do.
  Costs cost(const CostBasis& basis, Direction direction) const;
  Costs prepare_backward_cost(const CostBasis& basis) const {
    return preparation_cost(basis, Direction::forward, false);
  }
  Costs measure_cost(const CostBasis& basis, Direction direction) const;
  /// What the operation after reads.
  double result_bytes(const CostBasis& basis, Direction direction) const;

 private:
  const LoraWeights* lora_in(const Pass& pass) const {
    return pass.options.adapter ? pass.options.adapter->find(matmul_) : nullptr;
  }
  static bool drops(const Pass& pass, const LoraWeights& lora) { return pass.options.dropout && lora.has_dropout(); }
  int64_t depth_of(Direction direction) const { return direction == Direction::forward ? inputs() : outputs(); }
  int64_t width_of(Direction direction) const { return direction == Direction::forward ? outputs() : inputs(); }
  Tensor low_rank_in(const Pass& pass, const LoraWeights& lora) const {
    return pass.view(low_rank_.whole(pass.slot), lora.a.value.columns);
  }

  Tensor low_rank_gradient_in(const Pass& pass, const LoraWeights& lora) const {
    return pass.view(pass.scratch.low_rank_gradient, lora.a.value.columns);
  }
  Tensor codes_for(const Pass& pass, const MatmulInput& input) const {
    return input.absmax.empty() ? Tensor{} : pass.view(pass.scratch.codes, input.values.columns);
  }
  DropoutContext dropout_context(const Pass& pass, const LoraWeights& lora) const {
    return drops(pass, lora) ? DropoutContext{pass.token_keys, pass.view(pass.scratch.dropped, inputs())}
                             : DropoutContext{};
  }

  Epilogue frozen_matmul(const Pass& pass, Direction direction, const MatmulInput& input, const Tensor& result) const;
  void measure_int8_error(const Pass& pass, Direction direction, const QuantizedInput& input,
                          const Tensor& result) const;
  void prepare(const Pass& pass, Direction direction, const MatmulInput& input, const Tensor& inverse_rms = {}) const;
  /// A, with `low`: one for all projections, unless each has a mask of its own, as in PEFT.
  static std::vector<LoraDelta> parts_of_a(const Pass& pass, const LoraWeights& lora, const Tensor& low);
  Epilogue adapted_matmul(const Pass& pass, const MatmulInput& input, const Tensor& result,
                          const Tensor& inverse_rms) const;
  /// Adds the magnitudes' gradients, and returns the gradient before the gains.
  Tensor through_gains(const Pass& pass, const LoraWeights& lora, const Tensor& result_gradient) const;
  /// Gives the epilogue its backward deltas.
  void add_backward_deltas(const Pass& pass, const LoraWeights& lora, Epilogue& epilogue) const;
  Costs preparation_cost(const CostBasis& basis, Direction direction, bool with_codes) const;

  std::vector<const TensorSpec*> weights_;  ///< one for each projection
  std::vector<const TensorSpec*> biases_;   ///< one for each projection, or none
  int matmul_;
  LinearRole role_;
  int64_t rows_;
  const AdapterSpec* room_for_;  ///< the largest adapter that a pass may use
  FrozenMatrix frozen_;
  Tensor bias_;
  SavedTensor low_rank_;      ///< [tokens, adapted projections * rank]: the input times each A, scaled
  SavedTensor before_gains_;  ///< under DoRA, [tokens, outputs]
};

}  // namespace pptrain
