#pragma once

#include "pptrain/model/adapter_store.hpp"
#include "pptrain/model/loader.hpp"

namespace pptrain {

/// What a linear layer's backward pass needs from its forward pass.
struct LinearInput {
  LinearInput top(int64_t rows) const { return {values.top(rows), low_rank.top(rows), before_gains.top(rows)}; }

  Tensor values;        ///< [tokens, inputs]
  Tensor low_rank;      ///< [tokens, adapted projections * rank]: the input times each A
  Tensor before_gains;  ///< under DoRA, [tokens, outputs]
};

LinearInput with_low_rank(const Placement& place, Purpose purpose, Product product, const Tensor& values);

/// One product with frozen weights, and the LoRA adapters of the projections that are stacked in it.
class Linear {
 public:
  Linear(const Placement& place, AdapterStore& store, Product product, int layer);

  void load(const Loader& loader) const;

  /// Under DoRA, after each change of the adapter.
  void refresh_gains(Backend& backend, const Tensor& scratch) const;
  /// To the norms that the last refresh found, so that the adapter starts by changing nothing.
  void reset_magnitudes(Backend& backend) const;

  /// What the operation before must write, for `values` to be the input or the result's gradient.
  QuantizedInput quantized(const Pass& pass, Direction direction, const Tensor& values) const;

  /// Fills in what a backward pass needs, where the result is not needed.
  void prepare_backward(const Pass& pass, const LinearInput& input) const;
  Epilogue forward(const Pass& pass, const LinearInput& input, const Tensor& result) const;

  void add_adapter_gradients(const Pass& pass, const LinearInput& input, const Tensor& result_gradient) const;
  /// Adds the adapters' gradients too. `input_gradient` may be the input's own memory.
  Epilogue backward(const Pass& pass, const LinearInput& input, const Tensor& result_gradient,
                    const Tensor& input_gradient) const;

 private:
  struct Adapter {
    int64_t first_output;
    int64_t first_rank;  ///< its columns in the stacked A
    Parameter b;
    DropoutMask mask;
    Parameter magnitudes;

    Tensor outputs_in(const Tensor& result) const { return result.column_range(first_output, b.value.rows); }
    Tensor ranks_in(const Tensor& stacked) const { return stacked.column_range(first_rank, b.value.columns); }
    LoraDelta delta(const LinearInput& input) const { return {ranks_in(input.low_rank), b.value, first_output}; }
  };

  bool drops(const Pass& pass) const {
    return pass.kind.training && !pass.kind.spared_dropout && !adapters_.empty() && adapters_[0].mask.probability > 0;
  }
  bool has_magnitudes() const { return !gains_.empty() && !adapters_.empty(); }
  void reduce(const Pass& pass, const LinearInput& input) const;
  Epilogue adapted_product(const Pass& pass, const LinearInput& input, const Tensor& result) const;
  /// Adds the magnitudes' gradients, and returns the gradient before the gains.
  Tensor through_gains(const Pass& pass, const LinearInput& input, const Tensor& result_gradient) const;
  void add_factor_gradients(const Pass& pass, const LinearInput& input, const Tensor& result_gradient) const;
  static Tensor dropped(const Pass& pass, const Adapter& adapter, const Tensor& input);
  Epilogue frozen_matmul(const Pass& pass, Direction direction, const Tensor& values, const Tensor& result) const;
  void measure_error(const Pass& pass, Direction direction, const QuantizedInput& input, const Tensor& result) const;

  std::vector<Projection> projections_;
  Product product_;
  int layer_;
  float scale_;
  FrozenMatrix frozen_;
  Tensor bias_;
  Tensor gains_;  ///< under DoRA, [1, outputs] f32, as is the next
  Tensor inverse_norms_;
  Parameter a_;  ///< [inputs, adapted projections * rank], so that it is laid out like a B
  std::vector<Adapter> adapters_;
};

}  // namespace pptrain
