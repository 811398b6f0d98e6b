// The families whose layers are attention and a mixture of experts.

#include "layer_traits.hpp"

namespace pptrain {
namespace {

/// transformers takes either name, and has saved both.
void accept_alias(Json& config, const char* alias, const char* name) {
  if (!field(config, alias).is_null()) config[name] = config.at(alias);
}

void mixtral_layer(const Json& config, LayerDraft& layer) {
  require_llama_arithmetic(config, layer);
  require_default(config, "router_jitter_noise", 0);
  read_window_of_all_layers(config, layer);
  interleave_in_gguf(layer);
  use_experts(config, layer, {"num_local_experts", "intermediate_size"});
}

void qwen3_moe_layer(const Json& config, LayerDraft& layer) {
  require_llama_arithmetic(config, layer);
  read_attention_bias(config, layer);
  add_head_norms(layer);
  if (field_or(config, "use_sliding_window", false)) read_window_of_all_layers(config, layer);
  const bool listed_as_dense =
      std::ranges::count(field_or(config, "mlp_only_layers", std::vector<int>()), layer.index) > 0;
  if (listed_as_dense || (layer.index + 1) % size_field(config, "decoder_sparse_step", 1024, 1) != 0) return;
  use_experts(config, layer, {"num_experts", "moe_intermediate_size"}).router.normalizes =
      field_or(config, "norm_topk_prob", false);
}

void glm4_moe_layer(const Json& config, LayerDraft& layer) {
  require_default(config, "hidden_act", "silu");
  require_default(config, "n_group", 1);
  require_default(config, "topk_group", 1);
  layer.attention.qkv.has_bias = field_or(config, "attention_bias", false);
  if (field_or(config, "use_qk_norm", false)) add_head_norms(layer);
  if (layer.index < count_field(config, "first_k_dense_replace", most_layers, 1)) return;
  ExpertsSpec& experts = use_experts(config, layer, {"n_routed_experts", "moe_intermediate_size"});
  experts.router.sigmoid_scores = true;
  experts.router.choice_bias = "mlp.gate.e_score_correction_bias";
  experts.router.normalizes = field_or(config, "norm_topk_prob", true);
  experts.router.output_scale = float_field(config, "routed_scaling_factor", 1);
  experts.shared = shared_expert("mlp.shared_experts", layer.hidden(),
                                 experts.width() * size_field(config, "n_shared_experts", 64, 1));
}

void prepare_gpt_oss(Json& config) {
  accept_alias(config, "num_experts", "num_local_experts");
  if (!rope_settings(config).is_null()) return;
  config["rope_parameters"] = {
      {"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}};
}

void gpt_oss_layer(const Json& config, LayerDraft& layer) {
  require_whole_rope(layer);
  read_attention_bias(config, layer);
  read_window(config, layer, layer.index % 2 == 0);
  layer.attention.sinks = "self_attn.sinks";
  ExpertsSpec& experts = use_experts(config, layer, {"num_local_experts", "intermediate_size"});
  // Its softmax over the chosen experts equals one over all of them that is then normalized.
  experts.router.name = "mlp.router";
  experts.router.has_bias = true;
  for (LinearSpec* linear : {&experts.gate_up, &experts.down}) linear->has_bias = linear->stored_transposed = true;
  experts.gate_up.projections[0].order = {.run = 1};
  experts.activation = {float_field(config, "swiglu_alpha", 1.702), 0};
  experts.limit = float_field(config, "swiglu_limit", 7);
  experts.up_offset = 1;
}

constexpr auto expert_table = std::to_array<Family>({
    {.model_type = "mixtral",
     .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1000000, "num_local_experts": 8,
                     "num_experts_per_tok": 2})",
     .prepare_config = [](Json& config) { accept_alias(config, "num_experts", "num_local_experts"); },
     .describe_layer = mixtral_layer,
     .gguf_architecture = "llama",
     .tokenizer_choice = TokenizerChoice::of_family},
    {.model_type = "qwen3_moe",
     .defaults = R"({"num_key_value_heads": 4, "intermediate_size": 6144, "sliding_window": 4096, "num_experts": 128,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 768, "max_position_embeddings": 32768})",
     .prepare_config = [](Json& config) { accept_alias(config, "num_local_experts", "num_experts"); },
     .describe_layer = qwen3_moe_layer,
     .gguf_architecture = "qwen3moe",
     .tokenizer_class = "Qwen2Tokenizer"},
    {.model_type = "glm4_moe",
     .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                     "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
                     "num_nextn_predict_layers": 1, "max_position_embeddings": 131072})",
     .prepare_config =
         [](Json& config) {
           accept_alias(config, "num_local_experts", "n_routed_experts");
           accept_alias(config, "num_mtp_layers", "num_nextn_predict_layers");
         },
     .describe_layer = glm4_moe_layer,
     .gguf_architecture = "glm4moe",
     .tokenizer_choice = TokenizerChoice::of_family},
    {.model_type = "gpt_oss",
     .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150000,
                     "attention_bias": true, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
                     "max_position_embeddings": 131072})",
     .prepare_config = prepare_gpt_oss,
     .describe_layer = gpt_oss_layer,
     .overflows_fp16 = true,
     .gguf_architecture = "gpt-oss"},
});

}  // namespace

std::span<const Family> expert_families() { return expert_table; }

}  // namespace pptrain
