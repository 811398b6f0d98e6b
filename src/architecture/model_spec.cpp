#include "pptrain/architecture/model_spec.hpp"

#include "pptrain/base/error.hpp"

namespace pptrain {

std::string Projection::path(int layer) const {
  return fmt::format("model.layers.{}.{}.{}", layer, product <= Product::output ? "self_attn" : "mlp", name);
}

std::vector<Projection> ModelSpec::projections() const {
  const int64_t queries = heads.query_width();
  const int64_t keys = heads.key_width();
  const Projection output{"o_proj", Product::output, 0, hidden, queries};
  const Projection down{"down_proj", Product::down, 0, hidden, intermediate};
  if (fused_projections) {
    return {{"qkv_proj", Product::qkv, 0, heads.qkv_width(), hidden},
            output,
            {"gate_up_proj", Product::gate_up, 0, 2 * int64_t{intermediate}, hidden},
            down};
  }
  return {{"q_proj", Product::qkv, 0, queries, hidden},
          {"k_proj", Product::qkv, queries, keys, hidden},
          {"v_proj", Product::qkv, queries + keys, keys, hidden},
          output,
          {"gate_proj", Product::gate_up, 0, intermediate, hidden},
          {"up_proj", Product::gate_up, intermediate, intermediate, hidden},
          down};
}

void require_quantizable(const ModelSpec& spec, Quantization format) {
  if (std::ranges::count(spec.merged_onto, format) == 0) return;
  refuse(
      "model.path is a merge of an adapter onto {0} weights, and quantizing it to {0} again would round that adapter "
      "away. Use the original model with lora.init_from = the adapter, or set model.quantization = \"{1}\"",
      name_of(format), std::ranges::count(spec.merged_onto, Quantization::int8) == 0 ? "int8" : "none");
}

std::string tensor_names::norm(const ModelSpec& spec, int layer, LayerNorm which) {
  const char* before_mlp = spec.post_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm";
  const bool heads = spec.head_norm != HeadNorm::none;
  const std::array<const char*, 6> names{"input_layernorm",
                                         spec.post_norms ? "post_attention_layernorm" : nullptr,
                                         spec.parallel_block ? "input_layernorm" : before_mlp,
                                         spec.post_norms ? "post_feedforward_layernorm" : nullptr,
                                         heads ? "self_attn.q_norm" : nullptr,
                                         heads ? "self_attn.k_norm" : nullptr};
  const char* name = names.at(static_cast<size_t>(which));
  return name ? fmt::format("model.layers.{}.{}.weight", layer, name) : "";
}

}  // namespace pptrain
