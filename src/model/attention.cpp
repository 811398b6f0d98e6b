#include <utility>

#include "branch.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/model/block.hpp"
#include "pptrain/model/rope.hpp"

namespace pptrain {
namespace {

class AttentionBlock final : public Block {
 public:
  AttentionBlock(LayerPlacement& place, const AttentionSpec& spec, bool needs_input_gradient)
      : spec_(spec),
        policy_(place.policy),
        needs_input_gradient_(needs_input_gradient),
        start_(place, spec.norms.input, spec.qkv, place.tokens),
        end_(place, spec.output, spec.norms.output, place.tokens),
        cache_(place.arena.take(Purpose::activations, place.precision, place.cache_tokens, 2 * heads().key_width())),
        qkv_(place.save(Recomputation::costly, place.tokens, heads().qkv_width())),
        log_sum_exp_(place.save(Recomputation::costly, DType::f32, heads().query_heads, place.tokens)),
        attended_(place.save(Recomputation::costly, place.tokens, heads().query_width())) {
    Arena& scratch = place.block_scratch();
    branch_ = scratch.take(Purpose::scratch, place.precision, place.tokens,
                           std::max(spec.output.outputs(), heads().query_width()));
    qkv_gradient_ = scratch.take(Purpose::scratch, place.precision, place.tokens, heads().qkv_width());
    row_dots_ = scratch.take(Purpose::scratch, DType::f32, heads().query_heads, place.tokens);
    if (!spec.head_norms) return;
    head_norm_tensors_ = {&place.tensor(spec.head_norms->queries.name), &place.tensor(spec.head_norms->keys.name)};
    const int normalized = heads().query_heads + heads().key_heads;
    head_norm_ = {place.arena.take(Purpose::weights, DType::f32, normalized, heads().size),
                  spec.head_norms->queries.epsilon, spec.head_norms->queries.centered, normalized + heads().key_heads};
    before_head_norm_ = place.save(Recomputation::costly, place.tokens, heads().qkv_width());
  }

  void load(const Loader& loader) const override {
    start_.load(loader);
    end_.load(loader);
    if (!spec_.head_norms) return;
    loader.load_small(*head_norm_tensors_[0], 1, spec_.head_norms->queries.weight_offset,
                      head_norm_.weight.top(heads().query_heads));
    loader.load_small(*head_norm_tensors_[1], 1, spec_.head_norms->keys.weight_offset,
                      head_norm_.weight.row_range(heads().query_heads, heads().key_heads));
  }

  std::vector<const Linear*> linears() const override { return {&start_.linear(), &end_.linear()}; }

  void check_runs_on(DeviceKind device) const override {
    const size_t pairs = spec_.rope ? spec_.rope->frequencies.size() : 0;
    if (device == DeviceKind::cpu || (heads().size <= 256 && heads().size % 16 == 0 && pairs % 8 == 0)) return;
    refuse(
        "the model's head size is {}, and on a GPU it and its part under RoPE must be multiples of 16, up to 256. "
        "Choose another model, or set hardware.device = \"cpu\"",
        heads().size);
  }

  void forward(const Pass& pass, const Tensor& input, const Tensor& residual, const Tensor& sum) const override {
    Epilogue qkv = start_.forward(pass, input, pass[spec_.head_norms ? before_head_norm_ : qkv_]);
    if (spec_.head_norms) {
      pass.as(labels::epilogue)->apply_epilogue(std::exchange(qkv, {pass[qkv_]}));
      pass.as(labels::norm)->normalize(by_head(pass[before_head_norm_]), head_norm_, {by_head(pass[qkv_])});
    }
    apply_rope(pass, qkv, Direction::forward);
    attend(pass);
    end_.linear().quantize(pass, Direction::forward, pass[attended_]);
    end_.forward(pass, pass[attended_], branch_, residual, sum);
  }

  QuantizedInput gradient_input(const Pass& pass, const Tensor& gradient) const override {
    return end_.gradient_input(pass, gradient);
  }

  void backward(const Pass& pass, const Tensor& input, const Tensor& sum_gradient,
                const QuantizedInput& input_gradient) const override {
    const AttentionGradients gradients{pass.view(branch_, heads().query_width()),
                                       pass.view(qkv_gradient_, heads().qkv_width()),
                                       row_dots_.reshaped(heads().query_heads, pass.rows())};
    pass.as(labels::epilogue)->apply_epilogue(end_.backward(pass, pass[attended_], sum_gradient, gradients.output));
    pass.as(labels::attention_backward)->attend_backward(attention(pass), gradients);
    apply_rope(pass, {gradients.qkv}, Direction::backward);
    if (spec_.head_norms) {
      pass.as(labels::norm)
          ->normalize_backward(by_head(pass[before_head_norm_]), head_norm_, by_head(gradients.qkv),
                               {by_head(gradients.qkv)}, Write::replace);
    }
    if (policy_ == RecomputePolicy::cheap) start_.normalize_again(pass, input);
    if (!needs_input_gradient_) return start_.add_adapter_gradients(pass, gradients.qkv);
    start_.linear().quantize(pass, Direction::backward, gradients.qkv);
    start_.backward(pass, input, gradients.qkv, input_gradient);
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
        .backward = {{labels::epilogue, end_.linear().result_bytes(basis, Direction::backward) + attended},
                     {labels::attention_backward, 2 * (qkv + attended), 5 * matmul_flops, Arithmetic::attention, 3},
                     {labels::rope, 2 * qkv}},
        .recompute_cheap = {},
        .recompute_all = {}};
    own.forward += end_.linear().quantize_cost(basis, Direction::forward);
    own.backward += start_.linear().quantize_cost(basis, Direction::backward);
    if (spec_.head_norms) {
      own.forward += {{labels::epilogue, 2 * qkv}, {labels::norm, 2 * qkv}};
      own.backward += {{labels::norm, 3 * qkv}};
    }
    BlockCost all = start_.cost(basis) + own + end_.cost(basis);
    all.recompute_all = all.forward;
    return all;
  }

 private:
  const HeadShape& heads() const { return spec_.heads; }
  /// A row for each head.
  Tensor by_head(const Tensor& qkv) const { return qkv.reshaped(qkv.count() / heads().size, heads().size); }

  void apply_rope(const Pass& pass, const Epilogue& qkv, Direction direction) const {
    if (!spec_.rope) return pass.as(labels::rope)->apply_epilogue(qkv);
    pass.as(labels::rope)->apply_rope(qkv, pass.rope_tables.for_pass(pass, *spec_.rope, heads()), direction);
  }

  Attention attention(const Pass& pass) const {
    return {heads(),         static_cast<float>(spec_.score_scale),
            pass.positions,  pass[qkv_],
            pass[attended_], log_sum_exp_.whole(pass.slot).reshaped(heads().query_heads, pass.rows()),
            spec_.window,    spec_.score_cap};
  }

  void attend(const Pass& pass) const {
    const ProfileScope scope(pass.backend, labels::attention);
    if (pass.cached_rows == 0) return pass.backend.attend(attention(pass));
    const Attention fresh = attention(pass.part(0, pass.cached_rows));
    pass.backend.scatter_rows(fresh.qkv.column_range(heads().query_width(), cache_.columns), fresh.positions, cache_);
    pass.backend.attend_cached(fresh, cache_);
  }

  const AttentionSpec& spec_;
  RecomputePolicy policy_;
  bool needs_input_gradient_;
  BranchStart start_;
  BranchEnd end_;
  std::array<const TensorSpec*, 2> head_norm_tensors_{};
  Norm head_norm_;
  Tensor cache_;  ///< for decoding, [positions, keys and values]

  SavedTensor before_head_norm_;  ///< [tokens, qkv width]
  SavedTensor qkv_;               ///< the same, after RoPE
  SavedTensor log_sum_exp_;       ///< [query heads, tokens]
  SavedTensor attended_;          ///< [tokens, query width]

  Tensor branch_;  ///< scratch: forward, what is added to the residual; backward, the gradient of `attended_`
  Tensor qkv_gradient_;
  Tensor row_dots_;
};

}  // namespace

std::unique_ptr<Block> make_block(LayerPlacement& place, const AttentionSpec& spec, bool needs_input_gradient) {
  return std::make_unique<AttentionBlock>(place, spec, needs_input_gradient);
}

}  // namespace pptrain
