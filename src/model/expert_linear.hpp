#pragma once

#include "pptrain/backend/experts.hpp"
#include "pptrain/model/linear.hpp"

namespace pptrain {

/// Buffers that a block's two grouped GEMMs use in turn.
struct ExpertScratch {
  Tensor codes;
  Tensor absmax;
  Tensor low_rank_gradient;
};

/// A slice of a micro-batch on its way through a block's experts.
struct ExpertPass {
  const Pass& pass;
  std::unique_ptr<ExpertOperations> operations;
  Routing routing;
  const ExpertScratch& scratch;

  /// The start of a buffer, as one row of `width` for each choice.
  Tensor view(const Tensor& buffer, int64_t width) const { return buffer.reshaped(routing.rows(), width); }
};

/// One grouped GEMM with frozen weights, and its LoRA arithmetic. It alone knows whether the GEMM runs in int8.
class ExpertLinear {
 public:
  /// It takes at most `tokens` at a time, of which each has `chosen` rows.
  ExpertLinear(LayerPlacement& place, const LinearSpec& spec, int64_t tokens, int64_t chosen);

  int64_t inputs() const { return weights_.inputs(); }
  int64_t outputs() const { return weights_.outputs(); }
  /// [experts, outputs] f32, or empty. The operation after the GEMM adds it.
  const Tensor& bias() const { return bias_; }
  bool is_adapted() const { return !low_rank_.empty(); }
  LinearScratchSizes scratch_sizes() const;
  void load(const Loader& loader) const;

  /// What the operation before must write, for `values` to be the input or the result's gradient.
  ExpertInput wanted(const ExpertPass& slice, Direction direction, const Tensor& values) const;
  /// The same for `values` that have a row for each token, and that no such operation has written.
  ExpertInput quantized(const ExpertPass& slice, Direction direction, const Tensor& values) const;

  void forward(const ExpertPass& slice, const ExpertInput& input, const Tensor& result) const;
  /// Saves what the backward pass needs, where the result is not needed.
  void prepare_backward(const ExpertPass& slice, const ExpertInput& input) const;
  /// Adds the adapter's gradients too, for which alone it reads `input`. `input_gradient` may be that memory.
  void backward(const ExpertPass& slice, const ExpertInput& input, const ExpertInput& result_gradient,
                const Tensor& input_gradient) const;

  /// With LoRA, but without quantizing the input.
  Costs cost(const CostBasis& basis, Direction direction) const;
  Costs lora_cost(const CostBasis& basis, Direction direction) const;

 private:
  const LoraWeights* lora_in(const Pass& pass) const {
    return pass.options.adapter ? pass.options.adapter->find(matmul_) : nullptr;
  }
  Tensor low_rank_in(const ExpertPass& slice, const LoraWeights& lora) const {
    return slice.view(low_rank_.whole(slice.pass.slot), lora.a.value.columns);
  }
  void matmul(const ExpertPass& slice, Direction direction, const ExpertInput& input, const ExpertDelta& delta,
              const Tensor& result) const;
  void measure_int8_error(const ExpertPass& slice, Direction direction, const ExpertInput& input,
                          const Tensor& result) const;

  const TensorSpec* weight_;
  const TensorSpec* bias_tensor_;
  int matmul_;
  int64_t tokens_;
  int64_t chosen_;
  ExpertMatrices weights_;
  Tensor bias_;
  SavedTensor low_rank_;  ///< [rows, rank]: the input times A, scaled
};

}  // namespace pptrain
