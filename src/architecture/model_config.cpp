// From config.json to a ModelSpec: what all families share.

#include <fmt/ranges.h>

#include <charconv>

#include "family.hpp"

namespace pptrain {
namespace {

/// A multimodal checkpoint has its text model's settings in text_config.
std::string_view text_model_type(std::string_view model_type) {
  return model_type == "gemma3" ? "gemma3_text" : model_type;
}

const Family* find_family(std::string_view model_type) {
  const auto found = std::ranges::find(families(), text_model_type(model_type), &Family::model_type);
  return found == families().end() ? nullptr : &*found;
}

const Family& family_of(const Json& model_type) {
  if (const Family* family = model_type.is_string() ? find_family(model_type.get<std::string>()) : nullptr)
    return *family;
  std::vector<std::string_view> names;
  for (const Family& family : families()) names.push_back(family.model_type);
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

int hidden_size_of(const Json& config) { return size_field(config, "hidden_size", 1 << 16); }

NormSpec norm_named(const char* name, const Json& config) {
  return {name, static_cast<float>(positive_field(config, "rms_norm_eps", 1e-6))};
}

HeadShape read_heads(const Json& config) {
  HeadShape heads;
  heads.query_heads = size_field(config, "num_attention_heads", 512);
  heads.key_heads = size_field(config, "num_key_value_heads", 512, heads.query_heads);
  heads.size = size_field(config, "head_dim", 512, hidden_size_of(config) / heads.query_heads);
  if (heads.query_heads % heads.key_heads != 0) refuse("num_key_value_heads must divide num_attention_heads");
  return heads;
}

AttentionSpec llama_attention(const Json& config) {
  const int hidden = hidden_size_of(config);
  const HeadShape heads = read_heads(config);
  // Outside the braces: GCC 12 frees nested aggregates twice if a later member's initializer throws.
  const RopeSpec rope = read_rope(rope_settings(config), config, heads.size);
  return {.norms = {norm_named("input_layernorm", config)},
          .heads = heads,
          .qkv = {"qkv",
                  hidden,
                  {{"self_attn.q_proj", "attn_q", heads.query_width()},
                   {"self_attn.k_proj", "attn_k", heads.key_width()},
                   {"self_attn.v_proj", "attn_v", heads.key_width()}}},
          .output = {"o", heads.query_width(), {{"self_attn.o_proj", "attn_output", hidden}}},
          .rope = rope,
          .score_scale = 1 / std::sqrt(heads.size)};
}

MlpSpec llama_mlp(const Json& config) {
  const int hidden = hidden_size_of(config);
  const int width = size_field(config, "intermediate_size", 1 << 18);
  return {.norms = {norm_named("post_attention_layernorm", config)},
          .gate_up = {"gate and up", hidden, {{"mlp.gate_proj", "ffn_gate", width}, {"mlp.up_proj", "ffn_up", width}}},
          .down = {"down", width, {{"mlp.down_proj", "ffn_down", hidden}}}};
}

/// The values in which each layer differs from the rest of the config.
std::vector<Json> read_layer_overrides(const Json& config, int count) {
  constexpr std::array may_differ{"intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
                                  "sliding_window"};
  std::vector<Json> overrides(count, Json::object());
  for (const auto& [key, values] : field(config, "per_layer_config").items()) {
    int layer = -1;
    const char* end = std::from_chars(key.data(), key.data() + key.size(), layer).ptr;
    if (*end != '\0' || layer < 0 || layer >= count || !values.is_object())
      refuse("per_layer_config must have a table of values under a layer's number, but has {}", Json(key).dump());
    for (const auto& [name, value] : values.items()) {
      if (std::ranges::count(may_differ, name) > 0) continue;
      refuse("per_layer_config has {}, and pptrain lets layers differ only in {}. Choose another model",
             Json(name).dump(), fmt::join(may_differ, ", "));
    }
    overrides[layer] = values;
  }
  return overrides;
}

std::vector<LayerSpec> read_layers(Json config, const Family& family) {
  const int count = size_field(config, "num_hidden_layers", 1024);
  const std::vector<Json> overrides = read_layer_overrides(config, count);
  config.erase("per_layer_config");
  std::vector<LayerSpec> layers;
  for (int index = 0; index < count; ++index) {
    Json own = config;
    own.update(overrides[index]);
    DenseLayer layer(own, index, count);
    family.describe_layer(own, layer);
    layers.push_back({layer.attention, layer.mlp, layer.parallel});
  }
  return layers;
}

ModelSpec to_spec(const Json& whole) {
  const Family& family = family_of(field(whole, "model_type"));
  const bool multimodal = whole.at("model_type") != std::string(family.model_type);
  Json config = Json::parse(family.defaults);
  config.update(multimodal ? whole.at("text_config") : whole);
  // The wrapper has a head of its own, which it does not cap.
  if (multimodal) config.erase("final_logit_softcapping");
  require_default(config, "attention_dropout", 0);
  require_default(config, "rope_interleaved", false);

  ModelEnds ends{hidden_size_of(config), size_field(config, "vocab_size", 1 << 22), norm_named("norm", config),
                 field_or(whole, "tie_word_embeddings", field_or(config, "tie_word_embeddings", false))};
  if (family.describe_ends) family.describe_ends(config, ends);
  ModelSpec spec(ends, read_layers(config, family), multimodal);
  spec.gguf_architecture = family.gguf_architecture;
  spec.prequantized = is_prequantized(field(whole, "quantization_config"));
  spec.stored_type = read_stored_type(whole);
  for (const Json& format : field(whole, merged_onto_field))
    spec.merged_onto.push_back(quantization_named(format.get<std::string>()));
  return spec;
}

}  // namespace

DenseLayer::DenseLayer(const Json& config, int layer_index, int layer_count)
    : index(layer_index), count(layer_count), attention(llama_attention(config)), mlp(llama_mlp(config)) {}

ModelSpec parse_model_spec(std::string_view config_json) { return to_spec(parse_json(config_json)); }

ModelSpec read_model_spec(const fs::path& config_json) { return read_json_file(config_json, to_spec); }

std::string tokenizer_class_for(std::string_view model_type, std::string named) {
  if (named.ends_with("Fast")) named.resize(named.size() - std::strlen("Fast"));
  const Family* family = find_family(model_type);
  if (!family || (family->tokenizer_choice == TokenizerChoice::named && !named.empty())) return named;
  return std::string(family->tokenizer_class);
}

}  // namespace pptrain
