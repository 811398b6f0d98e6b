// Gemma 4, dense and with experts.

#include "layer_traits.hpp"

namespace pptrain {
namespace {

void refuse_e_models(const Json& config) {
  for (const char* name : {"hidden_size_per_layer_input", "num_kv_shared_layers"}) {
    if (count_field(config, name, INT32_MAX, 0) == 0) continue;
    refuse(
        "{} is {}, as in Gemma 4's E models (E2B and E4B), which pptrain does not support. Choose the 31B or the "
        "26B-A4B model",
        name, config.at(name).dump());
  }
}

/// Lists the layers' types, and moves the sizes of the global ones to per_layer_config, as transformers does.
void prepare_gemma4(Json& config) {
  refuse_e_models(config);
  const int count = size_field(config, "num_hidden_layers", most_layers);
  if (field(config, "layer_types").is_null()) {
    for (int layer = 0; layer < count; ++layer)
      config["layer_types"].push_back((layer + 1) % 6 != 0 ? "sliding_attention" : "full_attention");
  }
  const auto types = config.at("layer_types").get<std::vector<Json>>();
  if (!types.empty()) config["layer_types"].back() = "full_attention";
  if (config.contains("per_layer_config")) return;
  Json global{{"head_dim", size_field(config, "global_head_dim", 512, 512)}};
  if (field_or(config, "attention_k_eq_v", false) && !field(config, "num_global_key_value_heads").is_null())
    global["num_key_value_heads"] = size_field(config, "num_global_key_value_heads", 512);
  for (int layer = 0; layer < std::min<int64_t>(count, std::ssize(types)); ++layer) {
    if (config["layer_types"][layer] == "full_attention") config["per_layer_config"][std::to_string(layer)] = global;
  }
}

/// The experts run beside the MLP, each with norms of its own.
void add_gemma4_experts(const Json& config, LayerDraft& layer) {
  const auto norm = [&](const char* name) { return NormSpec{name, layer.mlp.norms.input.epsilon}; };
  ExpertsSpec& experts =
      use_experts(config, layer, {"num_experts", "moe_intermediate_size", "top_k_experts"}, "experts");
  experts.gate_up.projections[0].gguf_name = "ffn_gate_up_exps";
  experts.norms.input = norm("pre_feedforward_layernorm_2");
  experts.routed_norm = norm("post_feedforward_layernorm_2");
  experts.router.name = "router.proj";
  experts.router.norm = norm("router.scale");
  experts.router.logit_scale = 1 / std::sqrt(static_cast<float>(layer.hidden()));
  experts.router.expert_scales = "router.per_expert_scale";
  experts.shared = {layer.mlp.gate_up, layer.mlp.down};
  experts.shared->norms = {layer.mlp.norms.input, norm("post_feedforward_layernorm_1")};
}

void gemma4_layer(const Json& config, LayerDraft& layer) {
  require_default(config, "use_bidirectional_attention", "vision");  // which leaves text causal
  use_gemma_blocks(config, layer);
  add_head_norms(layer);
  AttentionSpec& attention = layer.attention;
  attention.head_norms->normalizes_values = true;
  attention.score_scale = 1;
  const bool sliding = read_window(config, layer, false);
  const Json& rope = config.at("rope_parameters").at(sliding ? "sliding_attention" : "full_attention");
  attention.rope = read_rope(rope, config, attention.heads.size);
  require_whole_rope(layer);
  attention.values_from_keys = !sliding && field_or(config, "attention_k_eq_v", false);
  if (attention.values_from_keys) attention.qkv.projections.pop_back();
  layer.output_scale = "layer_scalar";
  if (field_or(config, "enable_moe_block", false)) add_gemma4_experts(config, layer);
}

constexpr auto gemma4_table = std::to_array<Family>({
    {.model_type = "gemma4_text",
     .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512, "tie_word_embeddings": true,
                     "hidden_size_per_layer_input": 256, "rope_parameters": {"sliding_attention": {},
                     "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
     .prepare_config = prepare_gemma4,
     .describe_layer = gemma4_layer,
     .describe_ends = use_gemma_ends,
     .overflows_fp16 = true,
     .gguf_architecture = "gemma4"},
});

}  // namespace

std::span<const Family> gemma4_families() { return gemma4_table; }

}  // namespace pptrain
