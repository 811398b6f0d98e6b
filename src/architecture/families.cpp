// From config.json to a ModelSpec. A family is its defaults in transformers, and how it differs from Llama.

#include <fmt/ranges.h>

#include <algorithm>

#include "config_fields.hpp"

namespace pptrain {
namespace {

void read_attention_bias(const Json& config, ModelSpec& spec) {
  spec.biases[0] = spec.biases[1] = field_or(config, "attention_bias", false);
}

/// `by_default(layer)` says which layers have the window, unless the config lists them.
void read_window(const Json& config, ModelSpec& spec, const std::function<bool(int)>& by_default) {
  const Json& types = field(config, "layer_types");
  if (!types.is_null() && std::ssize(types) != spec.layers) refuse("layer_types must have an entry for each layer");
  spec.window = size_field(config, "sliding_window", no_window, no_window);
  for (int layer = 0; layer < spec.layers; ++layer) {
    if (!types.is_null() && types[layer] != "sliding_attention" && types[layer] != "full_attention") {
      refuse("layer_types has {}, which pptrain does not support. Choose another model", types[layer].dump());
    }
    spec.windowed.push_back(types.is_null() ? by_default(layer) : types[layer] == "sliding_attention");
  }
}

void describe_llama(const Json& config, ModelSpec& spec) {
  read_attention_bias(config, spec);
  spec.biases[2] = spec.biases[3] = field_or(config, "mlp_bias", false);
}

void describe_mistral(const Json& config, ModelSpec& spec) {
  require_default(config, "layer_types", nullptr);
  read_window(config, spec, [](int) { return true; });
}

void read_qwen_window(const Json& config, ModelSpec& spec) {
  if (!field_or(config, "use_sliding_window", false)) return;
  read_window(config, spec, [&](int layer) { return layer >= field_or(config, "max_window_layers", 28); });
}

void describe_qwen2(const Json& config, ModelSpec& spec) {
  spec.biases[0] = true;
  read_qwen_window(config, spec);
}

void describe_qwen3(const Json& config, ModelSpec& spec) {
  spec.head_norm = HeadNorm::shared;
  read_attention_bias(config, spec);
  read_qwen_window(config, spec);
}

/// Every `period`th layer has no window.
void describe_gemma(const Json& config, ModelSpec& spec, int period) {
  require_default(config, "hidden_activation", "gelu_pytorch_tanh");
  require_default(config, "use_bidirectional_attention", false);
  spec.activation = gelu_tanh;
  spec.post_norms = true;
  spec.norm_offset = 1;
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.hidden));
  spec.attention_scale = 1 / std::sqrt(positive_field(config, "query_pre_attn_scalar", 256));
  spec.logit_cap = static_cast<float>(positive_field(config, "final_logit_softcapping", 0));
  read_attention_bias(config, spec);
  read_window(config, spec, [&](int layer) { return (layer + 1) % period != 0; });
}

void describe_gemma2(const Json& config, ModelSpec& spec) {
  describe_gemma(config, spec, 2);
  spec.attention_cap = static_cast<float>(positive_field(config, "attn_logit_softcapping", 0));
}

void describe_gemma3(const Json& config, ModelSpec& spec) {
  describe_gemma(config, spec, size_field(config, "sliding_window_pattern", 1024, 6));
  require_default(config, "attn_logit_softcapping", nullptr);
  spec.head_norm = HeadNorm::shared;
  const Json& by_type = field(config, "rope_parameters");
  if (field(config, "rope_scaling").empty())
    spec.rope = read_rope(field(by_type, "full_attention"), config, spec.heads.size);
  const Json local{{"rope_theta", positive_field(config, "rope_local_base_freq", 10000)}};
  spec.window_rope = read_rope(field(by_type, "sliding_attention"), local, spec.heads.size);
}

void describe_phi3(const Json& config, ModelSpec& spec) {
  for (const char* name : {"resid_pdrop", "embd_pdrop"}) require_default(config, name, 0);
  spec.fused_projections = true;
  describe_mistral(config, spec);
}

void describe_cohere(const Json& config, ModelSpec& spec) {
  spec.parallel_block = spec.centered_norms = spec.rope.interleaved = true;
  spec.norm_epsilon = static_cast<float>(positive_field(config, "layer_norm_eps", 1e-5));
  spec.logit_scale = static_cast<float>(positive_field(config, "logit_scale", 0.0625));
  spec.head_norm = field_or(config, "use_qk_norm", false) ? HeadNorm::separate : HeadNorm::none;
  read_attention_bias(config, spec);
}

struct Family {
  std::string_view model_type;
  void (*describe)(const Json&, ModelSpec&);
  std::string_view defaults;  ///< for fields that the config leaves out, where they differ from Llama's
};

constexpr std::array<Family, 8> families{{
    {"llama", describe_llama, "{}"},
    {"mistral", describe_mistral, R"({"num_key_value_heads": 8, "sliding_window": 4096})"},
    {"qwen2", describe_qwen2,
     R"({"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768})"},
    {"qwen3", describe_qwen3,
     R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_position_embeddings": 32768})"},
    {"gemma2", describe_gemma2,
     R"({"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "tie_word_embeddings": true,
         "attn_logit_softcapping": 50, "final_logit_softcapping": 30})"},
    {"gemma3_text", describe_gemma3,
     R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
         "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
         "tie_word_embeddings": true, "rope_theta": 1000000})"},
    {"phi3", describe_phi3,
     R"({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "max_position_embeddings": 4096})"},
    {"cohere", describe_cohere, R"({"tie_word_embeddings": true, "rope_theta": 500000})"},
}};

const Family& family_of(const Json& model_type) {
  std::vector<std::string_view> names;
  for (const Family& family : families) {
    if (model_type == std::string(family.model_type)) return family;
    names.push_back(family.model_type);
  }
  refuse("model_type is {}, and pptrain supports {} and gemma3. Choose a model of one of those", model_type.dump(),
         fmt::join(names, ", "));
}

bool is_prequantized(const Json& quantization) {
  if (quantization.is_null()) return false;
  const auto method = field_or<std::string>(quantization, "quant_method", "bitsandbytes");
  const bool nf4 = field_or(quantization, "load_in_4bit", false) && field(quantization, "bnb_4bit_quant_type") == "nf4";
  if (method == "bitsandbytes" && nf4) return true;
  refuse(
      "this checkpoint is already quantized, with {}. Use the original in bf16, fp16 or fp32, which pptrain quantizes, "
      "or one in bitsandbytes' NF4, often named -bnb-4bit",
      method == "bitsandbytes" ? "bitsandbytes' int8 or FP4" : method);
}

DType read_stored_type(const Json& config) {
  const auto name = field_or(config, "dtype", field_or<std::string>(config, "torch_dtype", "bfloat16"));
  if (name == "float32") return DType::f32;
  return name == "float16" ? DType::f16 : DType::bf16;
}

ModelSpec read_sizes(const Json& config) {
  ModelSpec spec;
  spec.layers = size_field(config, "num_hidden_layers", 1024);
  spec.hidden = size_field(config, "hidden_size", 1 << 16);
  spec.intermediate = size_field(config, "intermediate_size", 1 << 18);
  spec.vocabulary = size_field(config, "vocab_size", 1 << 22);
  HeadShape& heads = spec.heads;
  heads.query_heads = size_field(config, "num_attention_heads", 512);
  heads.key_heads = size_field(config, "num_key_value_heads", 512, heads.query_heads);
  heads.size = size_field(config, "head_dim", 512, spec.hidden / heads.query_heads);
  if (heads.query_heads % heads.key_heads != 0) refuse("num_key_value_heads must divide num_attention_heads");
  return spec;
}

ModelSpec to_spec(const Json& whole) {
  const bool multimodal = field(whole, "model_type") == "gemma3";
  const Family& family = family_of(multimodal ? Json("gemma3_text") : field(whole, "model_type"));
  Json config = Json::parse(family.defaults);
  config.update(multimodal ? whole.at("text_config") : whole);
  // The wrapper has a head of its own, which it does not cap.
  if (multimodal) config.erase("final_logit_softcapping");

  ModelSpec spec = read_sizes(config);
  spec.norm_epsilon = static_cast<float>(positive_field(config, "rms_norm_eps", 1e-6));
  spec.rope = read_rope(rope_settings(config), config, spec.heads.size);
  spec.tied_embeddings = field_or(whole, "tie_word_embeddings", field_or(config, "tie_word_embeddings", false));
  spec.family = family.model_type;
  spec.multimodal = multimodal;
  spec.prequantized = is_prequantized(field(whole, "quantization_config"));
  spec.stored_type = read_stored_type(whole);
  for (const Json& format : field(whole, merged_onto_field))
    spec.merged_onto.push_back(quantization_named(format.get<std::string>()));
  family.describe(config, spec);

  require_default(config, "attention_dropout", 0);
  require_default(config, "rope_interleaved", false);
  if (!spec.post_norms) require_default(config, "hidden_act", "silu");
  if (!spec.fused_projections && 2 * std::ssize(spec.rope.frequencies) < spec.heads.size) {
    refuse("partial_rotary_factor is set, which only Phi-3 supports. Choose another model");
  }
  return spec;
}

}  // namespace

ModelSpec read_model_spec(const fs::path& config_json) { return read_json_file(config_json, to_spec); }

}  // namespace pptrain
