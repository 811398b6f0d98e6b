#include "pptrain/backend/delta_rule.hpp"

#include "branch.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/model/block.hpp"
#include "sequence_cache.hpp"

namespace pptrain {
namespace {

constexpr std::string_view delta_rule_label = "delta rule";
constexpr std::string_view delta_rule_backward_label = "delta rule backward";

class DeltaRuleBlock final : public Block {
 public:
  DeltaRuleBlock(LayerPlacement& place, const DeltaRuleSpec& spec, bool needs_input_gradient)
      : shape_{spec.key_heads, spec.value_heads, spec.key_size, spec.value_size, spec.convolution_taps},
        precision_(place.precision),
        needs_input_gradient_(needs_input_gradient),
        start_(place, spec.norms.input, spec.qkvz, place.tokens, NormReaders::several),
        end_(place, spec.output, spec.norms.output, place.tokens),
        gate_tensors_{&place.tensor(spec.beta_weights), &place.tensor(spec.decay_weights)},
        // Rows of zeros fill it up to a width that the GEMMs take.
        gate_weights_(place.arena.take(Purpose::weights, precision_, round_up(2 * int64_t{shape_.value_heads}, 16),
                                       spec.qkvz.inputs)),
        qkvz_(place.save(place.tokens, shape_.qkvz_width())),
        gates_(place.save(DType::f32, place.tokens, gate_weights_.rows)),
        qkv_(place.save(place.tokens, shape_.qkv_width())),
        records_(place.save(DType::u8, 1, place.tokens * shape_.record_bytes(precision_))),
        read_(place.save(place.tokens, shape_.value_width())),
        output_(place.save(place.tokens, shape_.value_width())) {
    const auto take_small = [&](const std::string& name, float offset = 0) {
      const TensorSpec& tensor = place.tensor(name);
      return small_weights_
          .emplace_back(
              SmallWeight{&tensor, offset, place.arena.take(Purpose::weights, DType::f32, tensor.rows, tensor.columns)})
          .values;
    };
    weights_ = {take_small(spec.convolution), take_small(spec.decay_log), take_small(spec.decay_bias),
                take_small(spec.head_norm.name, spec.head_norm.weight_offset), spec.head_norm.epsilon};
    cache_ = {take_cache(place, shape_.taps - 1, shape_.qkv_width()),
              place.arena.take(Purpose::activations, DType::f32, place.cache.sequences * shape_.value_heads,
                               int64_t{shape_.key_size} * shape_.value_size)};
    Arena& scratch = place.block_scratch();
    branch_ =
        scratch.take(Purpose::scratch, precision_, place.tokens, std::max(shape_.qkvz_width(), spec.output.outputs()));
    gate_gradient_ = scratch.take(Purpose::scratch, precision_, place.tokens, gate_weights_.rows);
    qkv_gradient_ = scratch.take(Purpose::scratch, precision_, place.tokens, shape_.qkv_width());
    state_gradients_ = scratch.take(Purpose::scratch, DType::u8, 1, place.tokens * shape_.scratch_bytes(precision_));
  }

  void load(const Loader& loader) const override {
    start_.load(loader);
    end_.load(loader);
    loader.backend.zero(gate_weights_);
    loader.load(*gate_tensors_[0], gate_weights_.top(shape_.value_heads));
    loader.load(*gate_tensors_[1], gate_weights_.row_range(shape_.value_heads, shape_.value_heads));
    for (const auto& [tensor, offset, values] : small_weights_) loader.load_small(*tensor, 1, offset, values);
  }

  std::vector<const Linear*> linears() const override { return {&start_.linear(), &end_.linear()}; }

  void check_runs_on(DeviceKind device) const override {
    if (device == DeviceKind::cpu) return;
    if (precision_ != DType::bf16) {
      refuse(
          "the model has layers with a gated delta rule, as Qwen3.5 does, and on a GPU they run only in bf16. Use a "
          "card "
          "from sm_80 on (A100, RTX 30) with model.precision = \"auto\", or set hardware.device = \"cpu\"");
    }
    if (shape_.has_gpu_kernels()) return;
    refuse(
        "the model's gated delta rule has heads of {} and {} and a convolution of {}, and on a GPU they must be {}, {} "
        "and {}. Choose another model, or set hardware.device = \"cpu\"",
        shape_.key_size, shape_.value_size, shape_.taps, DeltaRuleShape::gpu_head_size, DeltaRuleShape::gpu_head_size,
        DeltaRuleShape::gpu_taps);
  }

  MatmulInput forward_input(const Pass& pass, const Tensor& input) const override {
    return start_.forward_input(pass, input);
  }

  void forward(const Pass& pass, const Tensor& input, const Tensor& residual, const MatmulInput& sum) const override {
    const Epilogue projected = start_.forward(pass, input, pass[qkvz_]);
    pass.as(labels::epilogue)->apply_epilogue(projected);
    pass.as(labels::frozen_matmul)
        ->matmul(start_.normalized_in(pass), transpose(gate_weights_), 1, pass[gates_], Write::replace);
    if (!pass.decoded) {
      pass.as(delta_rule_label)->delta_rule()->forward(rule(pass), pass.has_backward);
    } else {
      const int64_t count = pass.decoded->count();
      pass.as(delta_rule_label)->delta_rule()->decode(rule(pass.part(0, count)), *pass.decoded, cache_);
      pass.backend.zero(pass[output_].row_range(count, pass.rows() - count));
    }
    end_.forward(pass, end_.linear().measured(pass, Direction::forward, pass[output_]), branch_, residual, sum);
  }

  MatmulInput gradient_input(const Pass& pass, const Tensor& gradient) const override {
    return end_.gradient_input(pass, gradient);
  }

  void backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                const MatmulInput& input_gradient) const override {
    const DeltaRuleGradients gradients{
        pass[output_], pass.view(branch_, shape_.qkvz_width()), gate_gradient_.top(pass.rows()),
        qkv_gradient_.top(pass.rows()),
        state_gradients_.column_range(0, pass.rows() * shape_.scratch_bytes(precision_))};
    const Epilogue of_output = end_.backward(pass, pass[output_], sum_gradient, gradients.output);
    pass.as(labels::epilogue)->apply_epilogue(of_output);
    if (gate_weights_.rows > 2 * int64_t{shape_.value_heads}) pass.backend.zero(gradients.gates);
    pass.as(delta_rule_backward_label)->delta_rule()->backward(rule(pass), gradients);
    if (!needs_input_gradient_) return start_.add_adapter_gradients(pass, input, gradients.qkvz);
    start_.backward(pass, input, start_.linear().measured(pass, Direction::backward, gradients.qkvz), input_gradient,
                    {gradients.gates, gate_weights_});
  }

  BlockCost cost(const CostBasis& basis) const override {
    const double hidden = basis.bytes(static_cast<double>(gate_weights_.columns));
    const double qkv = basis.bytes(static_cast<double>(shape_.qkv_width()));
    const double values = basis.bytes(static_cast<double>(shape_.value_width()));
    const double records = basis.tokens * static_cast<double>(shape_.record_bytes(precision_));
    const double state_gradients = basis.tokens * static_cast<double>(shape_.scratch_bytes(precision_));
    const double gate_flops = 2 * basis.tokens * static_cast<double>(gate_weights_.count());
    // The state is read twice and written once. The products within a chunk add half as much again.
    const double rule_flops = 9 * basis.tokens * static_cast<double>(shape_.value_width() * shape_.key_size);
    BlockCost own{
        .forward = {{labels::epilogue, start_.linear().result_bytes(basis, Direction::forward) + qkv + values},
                    {labels::frozen_matmul, hidden, gate_flops},
                    {delta_rule_label, 4 * qkv + 3 * values + records, rule_flops, Arithmetic::matmul, 4}},
        .backward = {{.label = labels::epilogue,
                      .bytes = end_.linear().result_bytes(basis, Direction::backward) + 2 * values,
                      .launches = 2},
                     {delta_rule_backward_label, 6 * qkv + 6 * values + records + 2 * state_gradients, 2 * rule_flops,
                      Arithmetic::matmul, 4},
                     {labels::frozen_matmul, 2 * hidden, gate_flops}},
        .recompute = {}};
    own.forward += end_.linear().measure_cost(basis, Direction::forward);
    own.backward += start_.linear().measure_cost(basis, Direction::backward);
    BlockCost all = start_.cost(basis) + own + end_.cost(basis);
    all.recompute = all.forward;
    return all;
  }

 private:
  struct SmallWeight {
    const TensorSpec* tensor;
    float offset;
    Tensor values;
  };

  DeltaRule rule(const Pass& pass) const {
    const Tensor records = records_.whole(pass.slot).column_range(0, pass.rows() * shape_.record_bytes(precision_));
    return {shape_,     weights_, pass.positions, pass[qkvz_],  pass[gates_],
            pass[qkv_], records,  pass[read_],    pass[output_]};
  }

  DeltaRuleShape shape_;
  DType precision_;
  bool needs_input_gradient_;
  BranchStart start_;
  BranchEnd end_;
  std::array<const TensorSpec*, 2> gate_tensors_;
  Tensor gate_weights_;  ///< [beta's rows and the decay's, hidden]
  std::vector<SmallWeight> small_weights_;
  DeltaRuleWeights weights_;
  DeltaRuleCache cache_;

  // As in DeltaRule.
  SavedTensor qkvz_;
  SavedTensor gates_;
  SavedTensor qkv_;
  SavedTensor records_;
  SavedTensor read_;
  SavedTensor output_;  ///< its gradient replaces it

  Tensor branch_;  ///< scratch: forward, what is added to the residual; backward, the gradient of `qkvz_`
  Tensor gate_gradient_;
  Tensor qkv_gradient_;
  Tensor state_gradients_;
};

}  // namespace

std::unique_ptr<Block> make_block(LayerPlacement& place, const DeltaRuleSpec& spec, bool needs_input_gradient) {
  return std::make_unique<DeltaRuleBlock>(place, spec, needs_input_gradient);
}

}  // namespace pptrain
