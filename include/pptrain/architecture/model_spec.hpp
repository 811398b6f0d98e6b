#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "pptrain/backend/operations.hpp"
#include "pptrain/base/files.hpp"

namespace pptrain {

struct RopeSpec {
  /// Radians a position, for each pair of a head's columns that turns.
  std::vector<double> frequencies;
  double amplitude = 1;
  bool interleaved = false;
  /// LongRoPE: a sequence of more than `short_length` tokens turns at these instead.
  std::vector<double> long_frequencies{};
  int64_t short_length = INT64_MAX;
};
RopeSpec plain_rope(double theta, int turned_columns);

/// A decoder layer's four products with frozen weights. Each stacks the projections that read the same input.
enum class Product : uint8_t { qkv, output, gate_up, down };
inline constexpr std::array all_products{Product::qkv, Product::output, Product::gate_up, Product::down};

/// One linear layer of the checkpoint.
struct Projection {
  std::string_view name;  ///< "q_proj"
  Product product;
  int64_t first_output;  ///< its first row in the stacked product
  int64_t outputs;
  int64_t inputs;

  /// "model.layers.3.self_attn.q_proj"
  std::string path(int layer) const;
};

/// Whether queries and keys are normalized, and with one weight for all heads or one for each.
enum class HeadNorm : uint8_t { none, shared, separate };

/// A model as plain values. The defaults are Llama's.
struct ModelSpec {
  int layers = 0;
  int hidden = 0;
  int intermediate = 0;
  int vocabulary = 0;
  HeadShape heads;
  float norm_epsilon = 0;
  RopeSpec rope;
  bool tied_embeddings = false;

  std::string_view family = "llama";  ///< config.json's model_type
  Activation activation = silu;
  std::array<bool, all_products.size()> biases{};
  bool fused_projections = false;  ///< the checkpoint has qkv_proj and gate_up_proj
  bool parallel_block = false;     ///< attention and the MLP read the same normalized input
  bool post_norms = false;         ///< each branch is normalized again before it is added
  bool centered_norms = false;
  float norm_offset = 0;  ///< is added to each norm's weight
  HeadNorm head_norm = HeadNorm::none;

  std::optional<double> attention_scale{};  ///< in place of 1 / sqrt(head size)
  float attention_cap = 0;
  int window = no_window;
  std::vector<bool> windowed{};  ///< by layer; empty if none is
  std::optional<RopeSpec> window_rope{};

  float embedding_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;

  bool multimodal = false;          ///< the text model is one part of the checkpoint
  bool prequantized = false;        ///< by bitsandbytes
  DType stored_type = DType::bf16;  ///< of the weights in the checkpoint
  /// The formats whose rounded values the weights stay close to, because adapters were merged onto those.
  std::vector<Quantization> merged_onto{};

  std::vector<Projection> projections() const;
  bool has_bias(Product product) const { return biases[static_cast<size_t>(product)]; }
  bool has_window(int layer) const { return !windowed.empty() && windowed[layer]; }
  /// A block's scale is one of its weights, so their type holds it exactly, unless it was itself quantized.
  DType scale_type() const { return prequantized ? DType::f32 : stored_type; }
};

/// The field of config.json that holds ModelSpec::merged_onto. transformers keeps it when it saves the model.
inline constexpr const char* merged_onto_field = "pptrain_merged_onto";
/// Refuses a format that would round a merged adapter away.
void require_quantizable(const ModelSpec& spec, Quantization format);

/// Reads a Hugging Face config.json, in the layout of transformers 4 or 5.
ModelSpec read_model_spec(const fs::path& config_json);

enum class LayerNorm : uint8_t { before_attention, after_attention, before_mlp, after_mlp, queries, keys };

namespace tensor_names {
inline const std::string embedding = "model.embed_tokens.weight";
inline const std::string final_norm = "model.norm.weight";
inline const std::string head = "lm_head.weight";
/// Empty if the model has no such norm.
std::string norm(const ModelSpec& spec, int layer, LayerNorm which);
/// Of a weight that is stored in NF4.
inline std::string scales_of(const std::string& weight) { return weight + ".absmax"; }
}  // namespace tensor_names

}  // namespace pptrain
