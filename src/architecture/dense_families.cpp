// The families whose layers are attention and an MLP.

#include "layer_traits.hpp"

namespace pptrain {
namespace {

void llama_layer(const Json& config, LayerDraft& layer) {
  require_llama_arithmetic(config, layer);
  read_attention_bias(config, layer);
  layer.mlp.gate_up.has_bias = layer.mlp.down.has_bias = field_or(config, "mlp_bias", false);
  interleave_in_gguf(layer);
}

void mistral_layer(const Json& config, LayerDraft& layer) {
  require_llama_arithmetic(config, layer);
  read_window_of_all_layers(config, layer);
  interleave_in_gguf(layer);
}

void ministral3_layer(const Json& config, LayerDraft& layer) {
  mistral_layer(config, layer);
  const Json& rope = rope_settings(config);
  if (field(rope, "llama_4_scaling_beta") == 0) return;
  layer.attention.query_scale = {positive_field(rope, "llama_4_scaling_beta"),
                                 size_field(rope, "original_max_position_embeddings", INT32_MAX)};
}

void qwen_layer(const Json& config, LayerDraft& layer) {
  require_llama_arithmetic(config, layer);
  if (field_or(config, "use_sliding_window", false))
    read_window(config, layer, layer.index >= field_or(config, "max_window_layers", 28));
}

void qwen2_layer(const Json& config, LayerDraft& layer) {
  qwen_layer(config, layer);
  layer.attention.qkv.has_bias = true;
}

void qwen3_layer(const Json& config, LayerDraft& layer) {
  qwen_layer(config, layer);
  read_attention_bias(config, layer);
  add_head_norms(layer);
}

/// Returns whether this layer is a sliding one, which all but every `period`th are.
bool gemma_layer(const Json& config, LayerDraft& layer, int period) {
  require_default(config, "use_bidirectional_attention", false);
  require_whole_rope(layer);
  use_gemma_blocks(config, layer);
  layer.for_each_norm([](NormSpec& norm) { norm.weight_offset = 1; });
  layer.attention.score_scale = 1 / std::sqrt(positive_field(config, "query_pre_attn_scalar", 256));
  return read_window(config, layer, (layer.index + 1) % period != 0);
}

void gemma_ends(const Json& config, ModelEnds& ends) {
  ends.final_norm.weight_offset = 1;
  use_gemma_ends(config, ends);
}

void gemma2_layer(const Json& config, LayerDraft& layer) {
  gemma_layer(config, layer, 2);
  layer.attention.score_cap = float_field(config, "attn_logit_softcapping", 0);
}

void gemma3_layer(const Json& config, LayerDraft& layer) {
  require_default(config, "attn_logit_softcapping", nullptr);
  add_head_norms(layer);
  const bool sliding = gemma_layer(config, layer, size_field(config, "sliding_window_pattern", 1024, 6));
  AttentionSpec& attention = layer.attention;
  const Json& by_type = field(config, "rope_parameters");
  if (sliding) {
    const Json local{{"rope_theta", positive_field(config, "rope_local_base_freq", 10000)}};
    attention.rope = read_rope(field(by_type, "sliding_attention"), local, attention.heads.size);
  } else if (field(config, "rope_scaling").empty()) {
    attention.rope = read_rope(field(by_type, "full_attention"), config, attention.heads.size);
  }
}

void phi3_layer(const Json& config, LayerDraft& layer) {
  require_default(config, "hidden_act", "silu");
  for (const char* name : {"resid_pdrop", "embd_pdrop"}) require_default(config, name, 0);
  read_window_of_all_layers(config, layer);
  layer.attention.qkv.projections = {{"self_attn.qkv_proj", "attn_qkv", layer.attention.qkv.outputs()}};
  layer.mlp.gate_up.projections = {{"mlp.gate_up_proj", "ffn_up", layer.mlp.gate_up.outputs()}};
}

void as_layer_norm(const Json& config, NormSpec& norm) {
  norm.centered = true;
  norm.epsilon = float_field(config, "layer_norm_eps", 1e-5);
}

void cohere_layer(const Json& config, LayerDraft& layer) {
  require_llama_arithmetic(config, layer);
  read_attention_bias(config, layer);
  layer.parallel = true;
  layer.mlp.norms = layer.attention.norms;
  layer.attention.rope->interleaved = true;
  if (field_or(config, "use_qk_norm", false)) {
    add_head_norms(layer);
    layer.attention.head_norms->queries.rows = layer.attention.heads.query_heads;
    layer.attention.head_norms->keys.rows = layer.attention.heads.key_heads;
  }
  layer.for_each_norm([&](NormSpec& norm) { as_layer_norm(config, norm); });
}

void cohere_ends(const Json& config, ModelEnds& ends) {
  as_layer_norm(config, ends.final_norm);
  ends.logit_scale = float_field(config, "logit_scale", 0.0625);
}

void smollm3_layer(const Json& config, LayerDraft& layer) {
  llama_layer(config, layer);
  // Despite its name, the list has a 1 for each layer that has RoPE.
  const Json& listed = field(config, "no_rope_layers");
  if (!listed.is_null() && std::ssize(listed) < layer.count) refuse("no_rope_layers must have an entry for each layer");
  const bool has_rope = listed.is_null()
                            ? (layer.index + 1) % size_field(config, "no_rope_layer_interval", 1024, 4) != 0
                            : listed.at(layer.index).get<int>() != 0;
  if (!has_rope) layer.attention.rope.reset();
  read_window(config, layer, !has_rope && field_or(config, "use_sliding_window", false));
}

void granite_layer(const Json& config, LayerDraft& layer) {
  llama_layer(config, layer);
  layer.attention.score_scale = positive_field(config, "attention_multiplier", 1);
  layer.attention.output.output_scale = layer.mlp.down.output_scale = float_field(config, "residual_multiplier", 1);
}

void granite_ends(const Json& config, ModelEnds& ends) {
  ends.embedding_scale = float_field(config, "embedding_multiplier", 1);
  ends.logit_scale = 1 / float_field(config, "logits_scaling", 1);
}

constexpr auto dense_table = std::to_array<Family>({
    {.model_type = "llama", .describe_layer = llama_layer, .gguf_architecture = "llama"},
    {.model_type = "mistral",
     .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096})",
     .describe_layer = mistral_layer,
     .gguf_architecture = "llama",
     .tokenizer_choice = TokenizerChoice::of_family},
    {.model_type = "ministral3",
     .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5})",
     .describe_layer = ministral3_layer,
     .gguf_architecture = "mistral3",
     .tokenizer_choice = TokenizerChoice::of_family},
    {.model_type = "qwen2",
     .defaults = R"({"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768})",
     .describe_layer = qwen2_layer,
     .gguf_architecture = "qwen2",
     .tokenizer_class = "Qwen2Tokenizer",
     .tokenizer_choice = TokenizerChoice::of_family},
    {.model_type = "qwen3",
     .defaults =
         R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_position_embeddings": 32768})",
     .describe_layer = qwen3_layer,
     .gguf_architecture = "qwen3",
     .tokenizer_class = "Qwen2Tokenizer"},
    {.model_type = "gemma2",
     .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "tie_word_embeddings": true,
                     "attn_logit_softcapping": 50, "final_logit_softcapping": 30})",
     .describe_layer = gemma2_layer,
     .describe_ends = gemma_ends,
     .gguf_architecture = "gemma2",
     .tokenizer_class = "GemmaTokenizer"},
    {.model_type = "gemma3_text",
     .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                     "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
                     "tie_word_embeddings": true, "rope_theta": 1000000})",
     .describe_layer = gemma3_layer,
     .describe_ends = gemma_ends,
     .gguf_architecture = "gemma3",
     .tokenizer_class = "GemmaTokenizer"},
    {.model_type = "phi3",
     .defaults = R"({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "max_position_embeddings": 4096})",
     .describe_layer = phi3_layer,
     .gguf_architecture = "phi3",
     .tokenizer_choice = TokenizerChoice::of_family},
    {.model_type = "cohere",
     .defaults = R"({"tie_word_embeddings": true, "rope_theta": 500000})",
     .describe_layer = cohere_layer,
     .describe_ends = cohere_ends,
     .gguf_architecture = "command-r",
     .tokenizer_class = "CohereTokenizer"},
    {.model_type = "smollm3",
     .defaults = R"({"num_key_value_heads": 4, "tie_word_embeddings": true, "rope_theta": 2000000,
                     "max_position_embeddings": 32768})",
     .describe_layer = smollm3_layer,
     .gguf_architecture = "smollm3"},
    {.model_type = "granite",
     .describe_layer = granite_layer,
     .describe_ends = granite_ends,
     .gguf_architecture = "granite",
     .tokenizer_choice = TokenizerChoice::of_family},
});

}  // namespace

std::span<const Family> dense_families() { return dense_table; }

}  // namespace pptrain
