#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "pptrain/core/files.hpp"
#include "pptrain/core/operations.hpp"

namespace pptrain {

struct Llama3RopeScaling {
  double factor = 0;
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  double original_length = 0;
};

struct RopeSpec {
  double theta = 0;
  std::optional<Llama3RopeScaling> llama3;
};

/// A decoder layer's four products with frozen weights. Each stacks the projections that read the same input.
enum class Product : uint8_t { qkv, output, gate_up, down };
inline constexpr std::array all_products{Product::qkv, Product::output, Product::gate_up, Product::down};

/// One linear layer of the checkpoint.
struct Projection {
  std::string_view parent;  ///< "self_attn"
  std::string_view name;    ///< "q_proj"
  Product product;
  int64_t first_output;  ///< its first row in the stacked product
  int64_t outputs;
  int64_t inputs;

  /// "model.layers.3.self_attn.q_proj"
  std::string path(int layer) const;
};

/// A model as plain values.
struct ModelSpec {
  int layers = 0;
  int hidden = 0;
  int intermediate = 0;
  int vocabulary = 0;
  HeadShape heads;
  float norm_epsilon = 0;
  RopeSpec rope;
  bool tied_embeddings = false;
  DType stored_type = DType::bf16;  ///< of the linear weights in the checkpoint

  std::vector<Projection> projections() const;
};

/// Reads a Hugging Face config.json, in the layout of transformers 4 or 5.
ModelSpec read_model_spec(const fs::path& config_json);

namespace tensor_names {
inline const std::string embedding = "model.embed_tokens.weight";
inline const std::string final_norm = "model.norm.weight";
inline const std::string head = "lm_head.weight";
std::string attention_norm(int layer);
std::string mlp_norm(int layer);
}  // namespace tensor_names

}  // namespace pptrain
