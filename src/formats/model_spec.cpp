#include "pptrain/formats/model_spec.hpp"

#include "pptrain/formats/json.hpp"

namespace pptrain {
namespace {

int size_field(const Json& config, const char* name, int most, std::optional<int> fallback = {}) {
  const Json& value = field(config, name);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number_integer() || value < 1 || value > most) {
    refuse("{} is {}, but must be a whole number from 1 to {}", name, value.dump(), most);
  }
  return value;
}

double positive_field(const Json& config, const char* name, std::optional<double> fallback = {}) {
  const Json& value = field(config, name);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value <= 0) refuse("{} is {}, but must be a number above 0", name, value.dump());
  return value;
}

/// Refuses a setting that would change the model's arithmetic.
void require_default(const Json& config, const char* name, const Json& supported) {
  const Json& value = field(config, name);
  if (!value.is_null() && value != supported) {
    refuse("{} is {}, and pptrain supports only {}. Choose another model", name, value.dump(), supported.dump());
  }
}

RopeSpec read_rope(const Json& config) {
  // Where both layouts stand, transformers takes the old one.
  const Json& old_layout = field(config, "rope_scaling");
  const Json& rope = old_layout.empty() ? field(config, "rope_parameters") : old_layout;
  require_default(rope, "partial_rotary_factor", 1);
  RopeSpec spec{positive_field(rope, "rope_theta", positive_field(config, "rope_theta", 10000)), {}};
  const auto type = field_or(rope, "rope_type", field_or<std::string>(rope, "type", "default"));
  if (type == "llama3") {
    spec.llama3 = {positive_field(rope, "factor"), positive_field(rope, "low_freq_factor"),
                   positive_field(rope, "high_freq_factor"), positive_field(rope, "original_max_position_embeddings")};
  } else if (type != "default") {
    refuse(R"(the RoPE type is "{}", and pptrain supports "default" and "llama3". Choose another model)", type);
  } else if (rope.contains("factor")) {
    refuse("the RoPE settings have a factor but no type of scaling. Add rope_type");
  }
  return spec;
}

DType read_stored_type(const Json& config) {
  const auto name = field_or(config, "dtype", field_or<std::string>(config, "torch_dtype", "bfloat16"));
  if (name == "float32") return DType::f32;
  return name == "float16" ? DType::f16 : DType::bf16;
}

void check_architecture(const Json& config) {
  if (field(config, "model_type") != "llama") {
    refuse(R"(model_type is {}, and pptrain supports "llama". Choose a model of the Llama architecture)",
           field(config, "model_type").dump());
  }
  if (!field(config, "quantization_config").is_null()) {
    refuse("this checkpoint is already quantized. Use the original in bf16, fp16 or fp32; pptrain quantizes it");
  }
  require_default(config, "hidden_act", "silu");
  require_default(config, "attention_bias", false);
  require_default(config, "mlp_bias", false);
  require_default(config, "attention_dropout", 0);
  require_default(config, "partial_rotary_factor", 1);
  require_default(config, "rope_interleaved", false);
}

ModelSpec to_spec(const Json& config) {
  check_architecture(config);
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
  if (heads.size == 0 || heads.size % 2 != 0) refuse("the head size is {}, but RoPE needs an even one", heads.size);
  spec.norm_epsilon = static_cast<float>(positive_field(config, "rms_norm_eps", 1e-6));
  spec.rope = read_rope(config);
  spec.tied_embeddings = field_or(config, "tie_word_embeddings", false);
  spec.stored_type = read_stored_type(config);
  return spec;
}

}  // namespace

std::string Projection::path(int layer) const { return fmt::format("model.layers.{}.{}.{}", layer, parent, name); }

std::vector<Projection> ModelSpec::projections() const {
  const int64_t queries = heads.query_width();
  const int64_t keys = heads.key_width();
  return {{"self_attn", "q_proj", Product::qkv, 0, queries, hidden},
          {"self_attn", "k_proj", Product::qkv, queries, keys, hidden},
          {"self_attn", "v_proj", Product::qkv, queries + keys, keys, hidden},
          {"self_attn", "o_proj", Product::output, 0, hidden, queries},
          {"mlp", "gate_proj", Product::gate_up, 0, intermediate, hidden},
          {"mlp", "up_proj", Product::gate_up, intermediate, intermediate, hidden},
          {"mlp", "down_proj", Product::down, 0, hidden, intermediate}};
}

ModelSpec read_model_spec(const fs::path& config_json) { return read_json_file(config_json, to_spec); }

std::string tensor_names::attention_norm(int layer) {
  return fmt::format("model.layers.{}.input_layernorm.weight", layer);
}

std::string tensor_names::mlp_norm(int layer) {
  return fmt::format("model.layers.{}.post_attention_layernorm.weight", layer);
}

}  // namespace pptrain
