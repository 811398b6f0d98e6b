// From config.json to a ModelSpec: what all families share.

#include <fmt/ranges.h>

#include <charconv>
#include <set>

#include "family.hpp"

namespace pptrain {
namespace {

/// A multimodal model, which has its text model's settings in text_config.
struct Wrapper {
  std::string_view model_type;
  std::string_view text_model_type;
  bool lets_text_config_choose = false;               ///< another type
  std::optional<TokenizerChoice> tokenizer_choice{};  ///< if not the family's
};
constexpr auto wrappers = std::to_array<Wrapper>({
    {"gemma3", "gemma3_text"},
    {"gemma4", "gemma4_text"},
    {"mistral3", "mistral", true},
    {"qwen3_5", "qwen3_5_text", false, TokenizerChoice::of_family},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
});

std::vector<Family> all_families() {
  std::vector<Family> all;
  for (const auto group : {dense_families(), expert_families(), qwen3_5_families(), gemma4_families()})
    all.insert(all.end(), group.begin(), group.end());
  return all;
}

template <class Rows>
auto row_for(const Rows& rows, std::string_view model_type) {
  using Row = typename Rows::value_type;
  const auto found = std::ranges::find(rows, model_type, &Row::model_type);
  return found == rows.end() ? std::nullopt : std::optional<Row>(*found);
}

Family family_of(const std::string& model_type) {
  if (const auto family = row_for(all_families(), model_type)) return *family;
  if (model_type.starts_with("qwen4"))
    refuse("model_type is {}, and pptrain does not support Qwen4. Choose Qwen3.5 or 3.6", Json(model_type).dump());
  std::set<std::string_view> names;
  for (const Family& family : all_families()) names.insert(family.model_type);
  for (const Wrapper& wrapper : wrappers) names.insert(wrapper.model_type);
  refuse("model_type is {}, and pptrain supports {}. Choose a model of one of those", Json(model_type).dump(),
         fmt::join(names, ", "));
}

std::string model_type_in(const Json& config) {
  const Json& type = field(config, "model_type");
  if (!type.is_string()) refuse("model_type is {}, but must name the model's family, such as \"llama\"", type.dump());
  return type;
}

std::string text_model_type(const Wrapper& wrapper, const Json& text_config) {
  const bool chooses = wrapper.lets_text_config_choose && text_config.contains("model_type");
  return chooses ? model_type_in(text_config) : std::string(wrapper.text_model_type);
}

void read_fp8_block(const Json& quantization, ModelSpec& spec) {
  require_default(quantization, "fmt", "e4m3");
  // transformers takes a missing size as 128 x 128, and null as one scale for a tensor.
  const Json block = quantization.value("weight_block_size", Json{128, 128});
  if (block.is_null()) return;
  const auto is_size = [](const Json& size) { return size.is_number_integer() && size > 0 && size <= INT32_MAX; };
  if (!block.is_array() || block.size() != 2 || !std::ranges::all_of(block, is_size))
    refuse("weight_block_size is {}, but must be two whole numbers above 0", block.dump());
  spec.fp8_block = block;
}

void read_stored_format(const Json& quantization, ModelSpec& spec) {
  if (quantization.is_null()) return;
  const auto method = field_or<std::string>(quantization, "quant_method", "bitsandbytes");
  const bool nf4 = field_or(quantization, "load_in_4bit", false) && field(quantization, "bnb_4bit_quant_type") == "nf4";
  spec.prequantized = method == "bitsandbytes" && nf4;
  spec.stored_in_mxfp4 = method == "mxfp4" && spec.model_type == "gpt_oss";
  spec.stored_in_fp8 = method == "fp8";
  if (spec.stored_in_mxfp4) spec.tensors.set_experts_format(Quantization::mxfp4);
  if (spec.stored_in_fp8) read_fp8_block(quantization, spec);
  if (spec.prequantized || spec.stored_in_mxfp4 || spec.stored_in_fp8) return;
  refuse(
      "this checkpoint is already quantized, with {}. Use the original in bf16, fp16, fp32 or FP8, which pptrain "
      "quantizes, or one in bitsandbytes' NF4, often named -bnb-4bit",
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
  const int count = size_field(config, "num_hidden_layers", most_layers);
  const std::vector<Json> overrides = read_layer_overrides(config, count);
  config.erase("per_layer_config");
  std::vector<LayerSpec> layers;
  for (int index = 0; index < count; ++index) {
    Json own = config;
    own.update(overrides[index]);
    LayerDraft layer(own, index, count);
    family.describe_layer(own, layer);
    layers.push_back(layer.finished());
  }
  return layers;
}

ModelSpec to_spec(const Json& whole) {
  const std::string model_type = model_type_in(whole);
  const std::optional<Wrapper> wrapper = row_for(wrappers, model_type);
  const Json& text_config = wrapper ? whole.at("text_config") : whole;
  const Family family = family_of(wrapper ? text_model_type(*wrapper, text_config) : model_type);
  Json config = Json::parse(family.defaults);
  config.update(text_config);
  if (family.prepare_config) family.prepare_config(config);
  // This wrapper has a head of its own, which it does not cap.
  if (model_type == "gemma3") config.erase("final_logit_softcapping");
  require_default(config, "attention_dropout", 0);
  require_default(config, "rope_interleaved", false);

  ModelEnds ends{hidden_size_of(config), size_field(config, "vocab_size", 1 << 22), norm_named("norm", config),
                 field_or(whole, "tie_word_embeddings", field_or(config, "tie_word_embeddings", false))};
  if (family.describe_ends) family.describe_ends(config, ends);
  ModelSpec spec(ends, read_layers(config, family), wrapper.has_value());
  spec.model_type = family.model_type;
  spec.gguf_architecture = family.gguf_architecture;
  spec.overflows_fp16 = family.overflows_fp16;
  spec.skipped_layers = count_field(config, "num_nextn_predict_layers", most_layers, 0);
  read_stored_format(field(whole, "quantization_config"), spec);
  spec.stored_type = read_stored_type(whole);
  for (const Json& format : field(whole, merged_onto_field))
    spec.merged_onto.push_back(quantization_named(format.get<std::string>()));
  return spec;
}

}  // namespace

LayerDraft::LayerDraft(const Json& config, int layer_index, int layer_count)
    : index(layer_index), count(layer_count), attention(llama_attention(config)), mlp(llama_mlp(config)) {}

LayerSpec LayerDraft::finished() const {
  return {delta_rule ? MixerSpec(*delta_rule) : MixerSpec(attention),
          experts ? FeedForwardSpec(*experts) : FeedForwardSpec(mlp), parallel, output_scale};
}

ModelSpec parse_model_spec(std::string_view config_json) { return to_spec(parse_json(config_json)); }

ModelSpec read_model_spec(const fs::path& config_json) { return read_json_file(config_json, to_spec); }

std::string tokenizer_class_for(std::string_view model_type, std::string named) {
  if (named.ends_with("Fast")) named.resize(named.size() - std::strlen("Fast"));
  const std::optional<Wrapper> wrapper = row_for(wrappers, model_type);
  const std::optional<Family> family = row_for(all_families(), wrapper ? wrapper->text_model_type : model_type);
  if (!family) return named;
  const TokenizerChoice choice = wrapper.value_or(Wrapper{}).tokenizer_choice.value_or(family->tokenizer_choice);
  if (choice == TokenizerChoice::named && !named.empty()) return named;
  return std::string(family->tokenizer_class);
}

}  // namespace pptrain
