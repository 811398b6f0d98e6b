#include "branch.hpp"
#include "pptrain/model/block.hpp"

namespace pptrain {
namespace {

/// A gated MLP. Tokens do not meet in it, so a long sequence can pass in slices of as many as its buffers hold.
class MlpBlock final : public Block {
 public:
  MlpBlock(LayerPlacement& place, const MlpSpec& spec)
      : activation_(spec.activation),
        policy_(place.policy),
        slice_rows_(place.mlp_tokens),
        start_(place, spec.norms.input, spec.gate_up, slice_rows_),
        end_(place, spec.down, spec.norms.output, slice_rows_),
        gate_up_(place.save(Recomputation::costly, slice_rows_, spec.gate_up.outputs())),
        gated_(place.save(Recomputation::cheap, slice_rows_, spec.down.inputs)),
        branch_(place.block_scratch().take(Purpose::scratch, place.precision, slice_rows_, spec.down.outputs())) {
    expect(policy_ >= RecomputePolicy::recompute || slice_rows_ == place.tokens, "a sliced MLP to be recomputed");
  }

  void load(const Loader& loader) const override {
    start_.load(loader);
    end_.load(loader);
  }

  std::vector<const Linear*> linears() const override { return {&start_.linear(), &end_.linear()}; }

  void forward(const Pass& whole, const Tensor& input, const Tensor& residual, const Tensor& sum) const override {
    for (const Pass& pass : slices_of(whole)) {
      const bool saves = pass.has_backward && policy_ < RecomputePolicy::recompute;
      to_gated(pass, rows_in(pass, input), saves, end_.linear().quantized(pass, Direction::forward, pass[gated_]));
      end_.forward(pass, pass[gated_], branch_, rows_in(pass, residual), rows_in(pass, sum));
    }
  }

  QuantizedInput gradient_input(const Pass& pass, const Tensor& gradient) const override {
    return end_.gradient_input(pass, gradient);
  }

  void backward(const Pass& whole, const Tensor& input, const Tensor& sum_gradient,
                const QuantizedInput& input_gradient) const override {
    for (const Pass& pass : slices_of(whole)) {
      recompute(pass, rows_in(pass, input));
      pass.as(labels::gate)
          ->gate_backward(end_.backward(pass, pass[gated_], rows_in(pass, sum_gradient), pass[gated_]), activation_,
                          start_.linear().quantized(pass, Direction::backward, pass[gate_up_]));
      start_.backward(pass, rows_in(pass, input), pass[gate_up_],
                      input_gradient.row_range(pass.first_row, pass.rows()));
    }
  }

  BlockCost cost(const CostBasis& basis) const override {
    const Linear& gate_up = start_.linear();
    const Linear& down = end_.linear();
    const double gated = basis.bytes(static_cast<double>(down.inputs()));
    const Costs gate{{labels::gate, gate_up.result_bytes(basis, Direction::forward) + 3 * gated}};
    const BlockCost own{.forward = gate + down.quantize_cost(basis, Direction::forward),
                        .backward = Costs{{labels::gate, down.result_bytes(basis, Direction::backward) + 4 * gated}} +
                                    gate_up.quantize_cost(basis, Direction::backward),
                        .recompute_cheap = {{labels::gate, 3 * gated}},
                        .recompute_all = gate};
    return start_.cost(basis) + own + end_.cost(basis);
  }

 private:
  std::vector<Pass> slices_of(const Pass& whole) const {
    std::vector<Pass> slices;
    for (int64_t first = 0; first < whole.rows(); first += slice_rows_)
      slices.push_back(whole.part(first, std::min(slice_rows_, whole.rows() - first)));
    return slices;
  }
  static Tensor rows_in(const Pass& slice, const Tensor& all) { return all.row_range(slice.first_row, slice.rows()); }

  void to_gated(const Pass& pass, const Tensor& input, bool saves_gate_up, const QuantizedInput& gated) const {
    pass.as(labels::gate)->gate(start_.forward(pass, input, pass[gate_up_]), activation_, saves_gate_up, gated);
  }

  void recompute(const Pass& pass, const Tensor& input) const {
    if (policy_ == RecomputePolicy::cheap) {
      start_.normalize_again(pass, input);
      pass.as(labels::gate)->gate({pass[gate_up_]}, activation_, true, {pass[gated_]});
    } else if (policy_ != RecomputePolicy::keep) {
      to_gated(pass, input, true, end_.recompute_input(pass, pass[gated_]));
      end_.recompute(pass, pass[gated_]);
    }
  }

  Activation activation_;
  RecomputePolicy policy_;
  int64_t slice_rows_;
  BranchStart start_;
  BranchEnd end_;
  SavedTensor gate_up_;  ///< [slice rows, 2 * width]; its gradient replaces it, as does the next one's
  SavedTensor gated_;    ///< [slice rows, width]
  Tensor branch_;        ///< scratch, for what is added to the residual
};

}  // namespace

std::unique_ptr<Block> make_block(LayerPlacement& place, const MlpSpec& spec) {
  return std::make_unique<MlpBlock>(place, spec);
}

}  // namespace pptrain
