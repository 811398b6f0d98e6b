#include "layer_traits.hpp"

namespace pptrain {

void read_attention_bias(const Json& config, LayerDraft& layer) {
  layer.attention.qkv.has_bias = layer.attention.output.has_bias = field_or(config, "attention_bias", false);
}

bool has_layer_type(const Json& config, const LayerDraft& layer, const char* other, bool by_default) {
  const Json& types = field(config, "layer_types");
  if (types.is_null()) return by_default;
  if (!types.is_array() || std::ssize(types) != layer.count) refuse("layer_types must have an entry for each layer");
  const Json& type = types[layer.index];
  if (type != other && type != "full_attention")
    refuse("layer_types has {}, which pptrain does not support. Choose another model", type.dump());
  return type == other;
}

bool read_window(const Json& config, LayerDraft& layer, bool by_default) {
  const bool sliding = has_layer_type(config, layer, "sliding_attention", by_default);
  if (sliding) layer.attention.window = size_field(config, "sliding_window", no_window, no_window);
  return sliding;
}

void read_window_of_all_layers(const Json& config, LayerDraft& layer) {
  require_default(config, "layer_types", nullptr);
  read_window(config, layer, true);
}

void add_head_norms(LayerDraft& layer) {
  const float epsilon = layer.attention.norms.input.epsilon;
  layer.attention.head_norms = {{"self_attn.q_norm", epsilon}, {"self_attn.k_norm", epsilon}};
}

void interleave_in_gguf(LayerDraft& layer) {
  std::vector<Projection>& qkv = layer.attention.qkv.projections;
  qkv[0].gguf_head_size = qkv[1].gguf_head_size = layer.attention.heads.size;
}

void require_whole_rope(const LayerDraft& layer) {
  if (2 * std::ssize(layer.attention.rope->frequencies) < layer.attention.heads.size)
    refuse("partial_rotary_factor is set, which this family does not support. Choose another model");
}

void require_llama_arithmetic(const Json& config, const LayerDraft& layer) {
  require_default(config, "hidden_act", "silu");
  require_whole_rope(layer);
}

void use_gemma_blocks(const Json& config, LayerDraft& layer) {
  require_default(config, "hidden_activation", "gelu_pytorch_tanh");
  const float epsilon = layer.attention.norms.input.epsilon;
  layer.attention.norms.output = {"post_attention_layernorm", epsilon};
  layer.mlp.norms = {{"pre_feedforward_layernorm", epsilon}, NormSpec{"post_feedforward_layernorm", epsilon}};
  layer.mlp.activation = gelu_tanh;
  read_attention_bias(config, layer);
}

void use_gemma_ends(const Json& config, ModelEnds& ends) {
  ends.embedding_scale = std::sqrt(static_cast<float>(ends.hidden));
  ends.logit_cap = float_field(config, "final_logit_softcapping", 0);
}

ExpertsSpec& use_experts(const Json& config, LayerDraft& layer, const ExpertFields& fields, const std::string& module) {
  const int count = size_field(config, fields.count, 4096);
  const int64_t width = size_field(config, fields.width, 1 << 18);
  ExpertsSpec& experts = layer.experts.emplace();
  experts.norms = layer.mlp.norms;
  experts.activation = layer.mlp.activation;
  experts.router = {"mlp.gate", size_field(config, fields.chosen, count)};
  // llama.cpp has gate and up apart, and each name takes the place of the braces.
  experts.gate_up = {"experts' gate and up", layer.hidden(), {{module + ".gate_up_proj", "ffn_{}_exps", 2 * width}}};
  experts.down = {"experts' down", width, {{module + ".down_proj", "ffn_down_exps", layer.hidden()}}};
  experts.gate_up.experts = experts.down.experts = count;
  return experts;
}

SharedExpertSpec shared_expert(const std::string& module, int64_t hidden, int64_t width) {
  return {{"shared gate and up",
           hidden,
           {{module + ".gate_proj", "ffn_gate_shexp", width}, {module + ".up_proj", "ffn_up_shexp", width}}},
          {"shared down", width, {{module + ".down_proj", "ffn_down_shexp", hidden}}}};
}

}  // namespace pptrain
