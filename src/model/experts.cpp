#include "pptrain/base/error.hpp"
#include "pptrain/model/block.hpp"
#include "routed_experts.hpp"

namespace pptrain {
namespace {

/// Routed experts, and perhaps a shared one, which is an MLP block of its own. Like an MLP, it can take a long sequence
/// in slices.
class ExpertsBlock final : public Block {
 public:
  ExpertsBlock(LayerPlacement& place, const ExpertsSpec& spec)
      : spec_(spec),
        model_type_(place.model.spec.model_type),
        precision_(place.precision),
        recomputes_(place.policy != RecomputePolicy::keep),
        slice_rows_(place.mlp_tokens),
        routed_(place, spec) {
    expect(recomputes_ || slice_rows_ == place.tokens, "sliced experts to be recomputed");
    expect(!spec.routed_norm || (spec.norms.output && spec.shared && !has_shared_gate()),
           "a norm of the routed experts to come before a plain sum and its norm");
    const int64_t hidden = spec.gate_up.inputs;
    if (spec.shared) {
      shared_ = make_block(place, MlpSpec{spec.shared->norms.value_or(BranchNorms{spec.norms.input}),
                                          spec.shared->gate_up, spec.shared->down, spec.activation});
      if (has_shared_gate() || !spec.norms.output) shared_result_ = place.save(place.tokens, hidden);
    }
    if (spec.routed_norm) {
      routed_norm_.emplace(place, place.layer, *spec.routed_norm);
      routed_sum_ = place.save(slice_rows_, hidden);
    }
    if (spec.norms.output) {
      output_norm_.emplace(place, place.layer, *spec.norms.output);
      branch_ = place.save(place.tokens, hidden);
    }
  }

  void load(const Loader& loader) const override {
    routed_.load(loader);
    if (shared_) shared_->load(loader);
    if (routed_norm_) routed_norm_->load(loader);
    if (output_norm_) output_norm_->load(loader);
  }

  std::vector<const Linear*> linears() const override {
    return shared_ ? shared_->linears() : std::vector<const Linear*>();
  }
  LinearScratchSizes own_scratch_sizes() const override { return routed_.scratch_sizes(); }

  void check_runs_on(DeviceKind device) const override {
    if (spec_.router.chosen > most_chosen_experts) {
      refuse("the model uses {} experts for each token. Choose one that uses at most {}", spec_.router.chosen,
             most_chosen_experts);
    }
    if (device != DeviceKind::cuda) return;
    if (precision_ != DType::bf16) {
      refuse(
          R"(the experts of {} need bf16. Use cards from the RTX 30 series or the A100 on, with model.precision = "auto")",
          model_type_);
    }
    if (spec_.width() % block_size != 0 || spec_.gate_up.inputs % block_size != 0) {
      refuse(
          R"(the model's experts are {} x {}, and on a GPU both must be multiples of {}. Choose another model, or set hardware.device = "cpu")",
          spec_.width(), spec_.gate_up.inputs, block_size);
    }
  }

  MatmulInput forward_input(const Pass& pass, const Tensor& input) const override {
    return shared_ ? shared_->forward_input(pass, input) : MatmulInput{input};
  }

  void forward(const Pass& whole, const Tensor& input, const Tensor& residual, const MatmulInput& sum) const override {
    if (!output_norm_) {
      const bool adds_shared = shared_ && !has_shared_gate();
      if (adds_shared) shared_->forward(whole, input, residual, {sum.values});
      if (has_shared_gate()) run_shared_alone(whole, input);
      for (const Pass& pass : whole.slices(slice_rows_)) {
        routed_.forward(pass, pass.rows_in(input), Choices::make, pass.rows_in(adds_shared ? sum.values : residual),
                        gated_shared_in(pass), pass.rows_in(sum.values));
      }
      return whole.measure(sum);
    }
    if (shared_) run_shared_alone(whole, input);
    for (const Pass& pass : whole.slices(slice_rows_)) add_routed_to_branch(pass, pass.rows_in(input), Choices::make);
    const Tensor normalized = whole.view(whole.scratch.normalized, input.columns);
    whole.as(labels::norm)->normalize(whole[branch_], output_norm_->norm(), {normalized});
    whole.as(labels::epilogue)->add(residual, {normalized}, sum);
  }

  MatmulInput gradient_input(const Pass& /*pass*/, const Tensor& gradient) const override { return {gradient}; }

  void backward(const Pass& whole, const Tensor& input, const Tensor& sum_gradient,
                const MatmulInput& input_gradient) const override {
    if (recomputes_ && needs_shared_result()) {
      run_shared_alone(whole, input);
      whole.measure(forward_input(whole, input));  // for its own recomputation
    }
    // The routed experts may overwrite the sum's gradient.
    if (shared_ && !needs_shared_result()) whole.backend.copy(sum_gradient, whole[shared_result_]);
    for (const Pass& pass : whole.slices(slice_rows_)) {
      const MatmulInput own_gradient = input_gradient.row_range(pass.first_row, pass.rows());
      prepare_routed(pass, pass.rows_in(input));
      routed_.backward(pass, pass.rows_in(input), through_norms(pass, pass.rows_in(sum_gradient)),
                       gated_shared_in(pass), shared_ ? MatmulInput{own_gradient.values} : own_gradient);
    }
    if (!shared_) return;
    whole.measure(shared_->gradient_input(whole, shared_buffer(whole)));
    shared_->backward(whole, input, shared_buffer(whole), input_gradient);
  }

  BlockCost cost(const CostBasis& basis) const override {
    const double hidden = basis.bytes(static_cast<double>(spec_.gate_up.inputs));
    BlockCost all = routed_.cost(basis);
    if (output_norm_) {
      const double norms = routed_norm_ ? 2 : 1;
      all.forward += Costs{{.label = labels::norm, .bytes = 2 * norms * hidden, .launches = norms},
                           {.label = labels::epilogue, .bytes = 3 * norms * hidden, .launches = norms}};
      all.backward.push_back({.label = labels::norm, .bytes = 3 * norms * hidden, .launches = norms});
      all.recompute = all.forward;
    }
    const Costs measure =
        basis.int8_matmul ? Costs{{.label = labels::quantize_input, .bytes = hidden, .launches = 2}} : Costs{};
    if (!output_norm_) all.forward += measure;
    if (!shared_) return all;
    const BlockCost shared = shared_->cost(basis);
    return all + shared + BlockCost{{}, measure, needs_shared_result() ? shared.forward + measure : Costs{}};
  }

 private:
  bool has_shared_gate() const { return spec_.shared && !spec_.shared->gate.empty(); }
  /// In the backward pass.
  bool needs_shared_result() const { return shared_ && (has_shared_gate() || output_norm_); }
  /// Where the shared expert's result goes if it runs alone, and where its gradient will be.
  Tensor shared_buffer(const Pass& whole) const { return whole[shared_result_.empty() ? branch_ : shared_result_]; }
  Tensor gated_shared_in(const Pass& pass) const {
    return has_shared_gate() ? pass.rows_in(shared_result_.whole(pass.slot)) : Tensor{};
  }
  Tensor branch_in(const Pass& pass) const { return pass.rows_in(branch_.whole(pass.slot)); }

  void run_shared_alone(const Pass& whole, const Tensor& input) const {
    const Tensor result = shared_buffer(whole);
    whole.backend.zero(result);
    shared_->forward(whole, input, result, {result});
  }

  void add_routed_to_branch(const Pass& pass, const Tensor& input, Choices choices) const {
    const Tensor branch = branch_in(pass);
    if (!routed_norm_)
      return routed_.forward(pass, input, choices, shared_ && !has_shared_gate() ? branch : Tensor{},
                             gated_shared_in(pass), branch);
    const Tensor normalized = pass.view(pass.scratch.normalized, input.columns);
    routed_.forward(pass, input, choices, {}, {}, pass[routed_sum_]);
    pass.as(labels::norm)->normalize(pass[routed_sum_], routed_norm_->norm(), {normalized});
    pass.as(labels::epilogue)->add(branch, {normalized}, {branch});
  }

  void prepare_routed(const Pass& pass, const Tensor& input) const {
    if (!recomputes_) return routed_.restore(pass, input);
    output_norm_ ? add_routed_to_branch(pass, input, Choices::keep) : routed_.recompute(pass, input);
  }

  /// Each norm's input is replaced by its gradient. It returns that of the routed experts' sum.
  Tensor through_norms(const Pass& pass, const Tensor& sum_gradient) const {
    if (!output_norm_) return sum_gradient;
    const Tensor branch = branch_in(pass);
    pass.as(labels::norm)->normalize_backward(branch, output_norm_->norm(), sum_gradient, {branch}, Write::replace);
    if (!routed_norm_) return branch;
    pass.as(labels::norm)
        ->normalize_backward(pass[routed_sum_], routed_norm_->norm(), branch, {pass[routed_sum_]}, Write::replace);
    return pass[routed_sum_];
  }

  const ExpertsSpec& spec_;
  std::string_view model_type_;
  DType precision_;
  bool recomputes_;
  int64_t slice_rows_;
  RoutedExperts routed_;
  std::unique_ptr<Block> shared_;
  std::optional<NormWeights> routed_norm_;
  std::optional<NormWeights> output_norm_;
  SavedTensor shared_result_;  ///< [tokens, hidden], unless that lies in `branch_`
  SavedTensor routed_sum_;     ///< [slice rows, hidden], before the routed experts' norm
  SavedTensor branch_;         ///< [tokens, hidden], before the output norm
};

}  // namespace

std::unique_ptr<Block> make_block(LayerPlacement& place, const ExpertsSpec& spec) {
  return std::make_unique<ExpertsBlock>(place, spec);
}

}  // namespace pptrain
