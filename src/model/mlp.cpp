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
        gate_up_(place.save(slice_rows_, spec.gate_up.outputs())) {
    Arena& scratch = place.block_scratch();
    gated_ = scratch.take(Purpose::scratch, place.precision, slice_rows_, spec.down.inputs);
    expect(policy_ >= RecomputePolicy::recompute || slice_rows_ == place.tokens, "a sliced MLP to be recomputed");
  }

  void load(const Loader& loader) const override {
    start_.load(loader);
    end_.load(loader);
  }

  std::vector<const Linear*> linears() const override { return {&start_.linear(), &end_.linear()}; }

  MatmulInput forward_input(const Pass& pass, const Tensor& input) const override {
    return start_.forward_input(pass, input);
  }

  void forward(const Pass& whole, const Tensor& input, const Tensor& residual, const MatmulInput& sum) const override {
    for (const Pass& pass : whole.slices(slice_rows_)) {
      const MatmulInput gated = end_.linear().wanted(pass, Direction::forward, gated_.top(pass.rows()));
      to_gated(pass, pass.rows_in(input), pass.has_backward && policy_ == RecomputePolicy::keep, gated);
      end_.forward(pass, gated, pass.scratch.normalized, pass.rows_in(residual),
                   sum.row_range(pass.first_row, pass.rows()));
    }
  }

  MatmulInput gradient_input(const Pass& pass, const Tensor& gradient) const override {
    return end_.gradient_input(pass, gradient);
  }

  void backward(const Pass& whole, const Tensor& input, const Tensor& sum_gradient,
                const MatmulInput& input_gradient) const override {
    for (const Pass& pass : whole.slices(slice_rows_)) {
      if (policy_ != RecomputePolicy::keep) {
        const MatmulInput gated = end_.recompute_input(pass, gated_.top(pass.rows()));
        to_gated(pass, pass.rows_in(input), true, gated);
        end_.recompute(pass, gated);
      }
      const MatmulInput gradient = start_.gradient_input(pass, pass[gate_up_], pass[gate_up_]);
      const Epilogue of_gated = end_.backward(pass, {}, pass.rows_in(sum_gradient), gated_.top(pass.rows()));
      pass.as(labels::gate)->gate_backward(of_gated, activation_, gradient);
      start_.backward(pass, pass.rows_in(input), gradient, input_gradient.row_range(pass.first_row, pass.rows()));
    }
  }

  BlockCost cost(const CostBasis& basis) const override {
    const double gated = basis.bytes(static_cast<double>(gated_.columns));
    const auto gate = [](double bytes) { return Costs{{.label = labels::gate, .bytes = bytes, .launches = 2}}; };
    const Costs forward = gate(start_.linear().result_bytes(basis, Direction::forward) + 3 * gated);
    return start_.cost(basis) +
           BlockCost{forward, gate(end_.linear().result_bytes(basis, Direction::backward) + 4 * gated), forward} +
           end_.cost(basis);
  }

 private:
  void to_gated(const Pass& pass, const Tensor& input, bool saves_gate_up, const MatmulInput& gated) const {
    pass.as(labels::gate)->gate(start_.forward(pass, input, pass[gate_up_]), activation_, saves_gate_up, gated);
  }

  Activation activation_;
  RecomputePolicy policy_;
  int64_t slice_rows_;
  BranchStart start_;
  BranchEnd end_;
  SavedTensor gate_up_;  ///< [slice rows, 2 * width]; its gradient replaces it
  Tensor gated_;         ///< scratch, [slice rows, width], also for its gradient
};

}  // namespace

std::unique_ptr<Block> make_block(LayerPlacement& place, const MlpSpec& spec) {
  return std::make_unique<MlpBlock>(place, spec);
}

}  // namespace pptrain
