// Qwen3.5 and 3.6: three layers of the gated delta rule for each one of attention.

#include "layer_traits.hpp"

namespace pptrain {
namespace {

DeltaRuleSpec read_delta_rule(const Json& config, const LayerDraft& layer) {
  DeltaRuleSpec rule;
  rule.norms = layer.attention.norms;
  rule.key_heads = size_field(config, "linear_num_key_heads", 512, 16);
  rule.value_heads = size_field(config, "linear_num_value_heads", 512, 32);
  if (rule.value_heads % rule.key_heads != 0) refuse("linear_num_key_heads must divide linear_num_value_heads");
  rule.key_size = size_field(config, "linear_key_head_dim", 512, 128);
  rule.value_size = size_field(config, "linear_value_head_dim", 512, 128);
  rule.qkvz = {"qkv and z",
               layer.hidden(),
               {{"linear_attn.in_proj_qkv", "attn_qkv", rule.qkv_width()},
                {"linear_attn.in_proj_z", "attn_gate", rule.value_width()}}};
  rule.output = {"out", rule.value_width(), {{"linear_attn.out_proj", "ssm_out", layer.hidden()}}};
  rule.convolution = "linear_attn.conv1d";
  rule.convolution_taps = size_field(config, "linear_conv_kernel_dim", 64, 4);
  rule.beta_weights = "linear_attn.in_proj_b";
  rule.decay_weights = "linear_attn.in_proj_a";
  rule.decay_bias = "linear_attn.dt_bias";
  rule.decay_log = "linear_attn.A_log";
  rule.head_norm = {"linear_attn.norm", rule.norms.input.epsilon};
  return rule;
}

void qwen3_5_layer(const Json& config, LayerDraft& layer) {
  require_default(config, "hidden_act", "silu");
  require_default(config, "attn_output_gate", true);
  read_attention_bias(config, layer);
  add_head_norms(layer);
  layer.for_each_norm([](NormSpec& norm) { norm.weight_offset = 1; });
  // The checkpoint has each head's query and then its gate.
  Projection& queries = layer.attention.qkv.projections[0];
  queries.outputs *= 2;
  queries.order = {.run = layer.attention.heads.size, .swaps_halves = true};
  layer.attention.has_output_gate = true;
  const int interval = size_field(config, "full_attention_interval", 1024, 4);
  if (has_layer_type(config, layer, "linear_attention", (layer.index + 1) % interval != 0))
    layer.delta_rule = read_delta_rule(config, layer);
}

void qwen3_5_moe_layer(const Json& config, LayerDraft& layer) {
  qwen3_5_layer(config, layer);
  require_default(config, "mlp_only_layers", Json::array());
  ExpertsSpec& experts = use_experts(config, layer, {"num_experts", "moe_intermediate_size"});
  experts.shared = shared_expert("mlp.shared_expert", layer.hidden(),
                                 size_field(config, "shared_expert_intermediate_size", 1 << 18));
  experts.shared->gate = "mlp.shared_expert_gate";
}

void qwen3_5_ends(const Json& /*config*/, ModelEnds& ends) { ends.final_norm.weight_offset = 1; }

constexpr auto qwen3_5_table = std::to_array<Family>({
    {.model_type = "qwen3_5_text",
     .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
                     "max_position_embeddings": 32768})",
     .describe_layer = qwen3_5_layer,
     .describe_ends = qwen3_5_ends,
     .gguf_architecture = "qwen35",
     .tokenizer_class = "Qwen3_5Tokenizer"},
    {.model_type = "qwen3_5_moe_text",
     .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25, "num_experts": 256,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                     "max_position_embeddings": 32768})",
     // It has no dense MLP, but every layer starts with one.
     .prepare_config = [](Json& config) { config["intermediate_size"] = 1; },
     .describe_layer = qwen3_5_moe_layer,
     .describe_ends = qwen3_5_ends,
     .gguf_architecture = "qwen35moe",
     .tokenizer_class = "Qwen3_5Tokenizer",
     .tokenizer_choice = TokenizerChoice::of_family},
});

}  // namespace

std::span<const Family> qwen3_5_families() { return qwen3_5_table; }

}  // namespace pptrain
