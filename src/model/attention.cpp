#include <utility>

#include "branch.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/model/block.hpp"
#include "pptrain/model/rope.hpp"
#include "sequence_cache.hpp"

namespace pptrain {
namespace {

class AttentionBlock final : public Block {
 public:
  AttentionBlock(LayerPlacement& place, const AttentionSpec& spec, bool needs_input_gradient)
      : spec_(spec),
        needs_input_gradient_(needs_input_gradient),
        start_(place, spec.norms.input, spec.qkv, place.tokens),
        end_(place, spec.output, spec.norms.output, place.tokens),
        cache_(take_cache(place, spec.window, 2 * heads().key_width())),
        projected_(place.save(place.tokens, spec.qkv.outputs())),
        log_sum_exp_(place.save(DType::f32, heads().query_heads, place.tokens)),
        attended_(place.save(place.tokens, heads().query_width())) {
    const auto take_weights = [&](int64_t rows, int64_t columns) {
      return place.arena.take(Purpose::weights, DType::f32, rows, columns);
    };
    Arena& scratch = place.block_scratch();
    branch_ = scratch.take(Purpose::scratch, place.precision, place.tokens,
                           std::max(spec.output.outputs(), heads().query_width()));
    gradient_ = scratch.take(Purpose::scratch, place.precision, place.tokens, gate_width() + heads().qkv_width());
    row_dots_ = scratch.take(Purpose::scratch, DType::f32, heads().query_heads, place.tokens);
    if (spec.head_norms || spec.values_from_keys || spec.has_output_gate)
      qkv_ = place.save(place.tokens, heads().qkv_width());
    if (!spec.sinks.empty()) {
      sinks_tensor_ = &place.tensor(spec.sinks);
      sinks_ = take_weights(1, heads().query_heads);
    }
    if (!spec.head_norms) return;
    head_norm_tensors_ = {&place.tensor(spec.head_norms->queries.name), &place.tensor(spec.head_norms->keys.name)};
    const int normalized = heads().query_heads + (spec.head_norms->normalizes_values ? 2 : 1) * heads().key_heads;
    head_norm_ = {take_weights(normalized, heads().size), spec.head_norms->queries.epsilon,
                  spec.head_norms->queries.centered};
  }

  void load(const Loader& loader) const override {
    start_.load(loader);
    end_.load(loader);
    if (sinks_tensor_) loader.load_small(*sinks_tensor_, 1, 0, sinks_);
    if (!spec_.head_norms) return;
    const Tensor& weights = head_norm_.weight;
    loader.backend.upload(std::vector(weights.count(), 1.0F).data(), weights);  // for the values
    loader.load_small(*head_norm_tensors_[0], 1, spec_.head_norms->queries.weight_offset,
                      weights.top(heads().query_heads));
    loader.load_small(*head_norm_tensors_[1], 1, spec_.head_norms->keys.weight_offset,
                      weights.row_range(heads().query_heads, heads().key_heads));
  }

  std::vector<const Linear*> linears() const override { return {&start_.linear(), &end_.linear()}; }

  void check_runs_on(DeviceKind device) const override {
    const size_t pairs = spec_.rope ? spec_.rope->frequencies.size() : 0;
    const int widest = spec_.score_cap == 0 && branch_.type == DType::bf16 ? 512 : 256;
    if (device == DeviceKind::cpu || (heads().size <= widest && heads().size % 16 == 0 && pairs % 8 == 0)) return;
    refuse(
        "the model's head size is {}, and on this GPU it and its part under RoPE must be multiples of 16, up to {}. "
        "Choose another model, or set hardware.device = \"cpu\"",
        heads().size, widest);
  }

  MatmulInput forward_input(const Pass& pass, const Tensor& input) const override {
    return start_.forward_input(pass, input);
  }

  void forward(const Pass& pass, const Tensor& input, const Tensor& residual, const MatmulInput& sum) const override {
    Epilogue projected = start_.forward(pass, input, pass[projected_]);
    if (spec_.has_output_gate)
      pass.as(labels::epilogue)->apply_epilogue(std::exchange(projected, {past_gates(pass[projected_])}));
    pass.as(labels::rope)->transform_heads(projected, head_transform(pass), qkv(pass));
    attend(pass);
    end_.forward(pass, end_.linear().measured(pass, Direction::forward, output_input(pass)), branch_, residual, sum);
  }

  MatmulInput gradient_input(const Pass& pass, const Tensor& gradient) const override {
    return end_.gradient_input(pass, gradient);
  }

  void backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                const MatmulInput& input_gradient) const override {
    const Tensor of_attended = pass.view(branch_, heads().query_width());
    const Epilogue epilogue = end_.backward(pass, output_input(pass), sum_gradient, of_attended);
    pass.as(labels::epilogue)->apply_epilogue(epilogue);
    const Tensor gradient = gradient_.top(pass.rows());
    if (spec_.has_output_gate)
      pass.as(labels::gate)
          ->sigmoid_gate_backward(gates_in(pass[projected_]), pass[attended_], of_attended, gates_in(gradient));
    pass.as(labels::attention_backward)
        ->attend_backward(attention(pass),
                          {of_attended, past_gates(gradient), row_dots_.reshaped(heads().query_heads, pass.rows())});

    const Tensor of_projected = gradient.column_range(0, spec_.qkv.outputs());
    const MatmulInput wanted =
        needs_input_gradient_ ? start_.gradient_input(pass, of_projected, pass[projected_]) : MatmulInput{of_projected};
    const bool is_all_heads = !spec_.has_output_gate && !spec_.values_from_keys;
    pass.as(labels::rope)
        ->transform_heads_backward(past_gates(pass[projected_]), head_transform(pass),
                                   is_all_heads ? wanted : MatmulInput{past_gates(gradient)});
    if (!is_all_heads) pass.measure(wanted);
    needs_input_gradient_ ? start_.backward(pass, input, wanted, input_gradient)
                          : start_.add_adapter_gradients(pass, input, of_projected);
  }

  BlockCost cost(const CostBasis& basis) const override {
    const double qkv = basis.bytes(static_cast<double>(heads().qkv_width()));
    const double attended = basis.bytes(static_cast<double>(heads().query_width()));
    // A query sees all keys before it, until the window is full.
    const double window = std::min<double>(spec_.window, basis.example_length);
    const double mean_keys = window - window * (window - 1) / (2 * basis.example_length);
    const double matmul_flops = 2 * basis.tokens * mean_keys * static_cast<double>(heads().query_width());
    BlockCost own{
        .forward = {{labels::rope, start_.linear().result_bytes(basis, Direction::forward) + qkv},
                    {labels::attention, qkv + attended, 2 * matmul_flops, Arithmetic::attention, 2}},
        .backward = {{.label = labels::epilogue,
                      .bytes = end_.linear().result_bytes(basis, Direction::backward) + 2 * attended,
                      .launches = 2},
                     {labels::attention_backward, 2 * (qkv + attended), 5 * matmul_flops, Arithmetic::attention, 3},
                     {.label = labels::rope, .bytes = (basis.int8_matmul ? 3 : 2) * qkv, .launches = 2}},
        .recompute = {}};
    own.forward += end_.linear().measure_cost(basis, Direction::forward);
    if (!qkv_.empty()) {
      own.forward += {{labels::rope, 2 * qkv}};
      own.backward += {{labels::rope, 2 * qkv}};
    }
    if (spec_.has_output_gate) {
      own.forward += {{labels::gate, 3 * attended}};
      own.backward += {{.label = labels::gate, .bytes = 8 * attended, .launches = 2}};
    }
    BlockCost all = start_.cost(basis) + own + end_.cost(basis);
    all.recompute = start_.linear().measure_cost(basis, Direction::forward) + all.forward;
    return all;
  }

 private:
  const HeadShape& heads() const { return spec_.heads; }
  int64_t gate_width() const { return spec_.has_output_gate ? heads().query_width() : 0; }
  Tensor gates_in(const Tensor& projected) const { return projected.column_range(0, gate_width()); }
  Tensor past_gates(const Tensor& projected) const {
    return projected.column_range(gate_width(), projected.columns - gate_width());
  }
  Tensor qkv(const Pass& pass) const { return pass[qkv_.empty() ? projected_ : qkv_]; }

  HeadTransform head_transform(const Pass& pass) const {
    const QueryScale scale = spec_.query_scale.value_or(QueryScale{0, 1});
    return {heads(),
            spec_.values_from_keys,
            head_norm_,
            spec_.rope ? pass.rope_tables.for_pass(pass, *spec_.rope) : Rope{},
            static_cast<float>(scale.beta),
            static_cast<int>(scale.period),
            pass.positions};
  }

  /// What the output projection reads. The gated values are not saved.
  Tensor output_input(const Pass& pass) const {
    if (!spec_.has_output_gate) return pass[attended_];
    const Tensor gated = pass.view(gradient_, heads().query_width());
    pass.as(labels::gate)->sigmoid_gate(gates_in(pass[projected_]), pass[attended_], gated);
    return gated;
  }

  Attention attention(const Pass& pass) const {
    return {heads(),         static_cast<float>(spec_.score_scale),
            pass.positions,  qkv(pass),
            pass[attended_], log_sum_exp_.whole(pass.slot).reshaped(heads().query_heads, pass.rows()),
            spec_.window,    spec_.score_cap,
            sinks_};
  }

  void attend(const Pass& pass) const {
    const ProfileScope scope(pass.backend, labels::attention);
    if (!pass.decoded) return pass.backend.attend(attention(pass));
    const DecodedRows& rows = *pass.decoded;
    const auto decoding = pass.backend.decoding();
    decoding->store(qkv(pass).column_range(heads().query_width(), cache_.rows.columns), rows, cache_);
    if (rows.prompt_rows > 0) {
      // This may run on into the tokens after the prompts, whose output the cache then replaces.
      Attention prompts =
          attention(pass.part(0, round_up(rows.prompt_rows, traits_of(pass.backend.kind()).row_multiple)));
      prompts.positions = rows.packed_positions.column_range(0, prompts.qkv.rows);
      pass.backend.attend(prompts);
    }
    decoding->attend(attention(pass), rows, cache_);
  }

  const AttentionSpec& spec_;
  bool needs_input_gradient_;
  BranchStart start_;
  BranchEnd end_;
  std::array<const TensorSpec*, 2> head_norm_tensors_{};
  Norm head_norm_;
  const TensorSpec* sinks_tensor_ = nullptr;
  Tensor sinks_;
  SequenceCache cache_;  ///< of keys and values

  SavedTensor projected_;    ///< [tokens, the gates and Q, K and V]. Unless there is `qkv_`, RoPE works in place.
  SavedTensor qkv_;          ///< [tokens, qkv width], after the head norms and RoPE
  SavedTensor log_sum_exp_;  ///< [query heads, tokens]
  SavedTensor attended_;     ///< [tokens, query width]

  Tensor branch_;    ///< scratch: forward, what is added to the residual; backward, the gradient of `attended_`
  Tensor gradient_;  ///< scratch, of the gates and Q, K and V
  Tensor row_dots_;
};

}  // namespace

std::unique_ptr<Block> make_block(LayerPlacement& place, const AttentionSpec& spec, bool needs_input_gradient) {
  return std::make_unique<AttentionBlock>(place, spec, needs_input_gradient);
}

}  // namespace pptrain
