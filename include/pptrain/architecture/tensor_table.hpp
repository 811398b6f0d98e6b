#pragma once

// Every frozen tensor of a model. Loading, adapters, the int8 choice, merging and GGUF all follow this table.

#include <map>
#include <span>

#include "pptrain/architecture/layer_spec.hpp"

namespace pptrain {

inline constexpr int no_layer = -1;
/// In lora.targets, for both matmuls of the routed experts.
inline constexpr const char* experts_target = "experts";

/// What only the weight of a layer's projection has.
struct ProjectionInfo {
  int matmul = 0;                  ///< an index into TensorTable::matmuls()
  int64_t first_output = 0;        ///< its first row in that matmul's stacked weights
  std::string target;              ///< in lora.targets: "q_proj", or experts_target
  std::string adapter_name;        ///< in PEFT's files, before ".lora_A.weight"
  std::string gguf_name;           ///< "blk.3.attn_q.weight"
  int gguf_head_size = 0;          ///< as in Projection
  bool stored_transposed = false;  ///< as in LinearSpec
};

struct TensorSpec {
  std::string name;  ///< as in a text-only checkpoint, except that it always ends in ".weight" or ".bias"
  int64_t rows = 0;  ///< of all experts together
  int64_t columns = 0;
  int layer = no_layer;
  Quantization format = Quantization::none;  ///< on the device
  std::optional<ProjectionInfo> projection{};
  int experts = 0;   ///< set for the weights and biases of routed experts
  RowOrder order{};  ///< of a weight's rows, or of a bias's columns

  /// Of a projection's weight, for one expert.
  int64_t outputs() const { return rows / std::max(experts, 1); }
  /// The name without ".weight".
  std::string module() const { return name.substr(0, name.rfind('.')); }
};

/// One matmul with frozen weights.
struct MatmulSpec {
  int layer = 0;
  std::string label;
  int64_t inputs = 0;
  int64_t outputs = 0;  ///< of one expert
  int experts = 0;      ///< 0 for a dense matmul
};

namespace tensor_names {
inline const std::string embedding = "model.embed_tokens.weight";
inline const std::string head = "lm_head.weight";
/// Of a part of a layer, or with no_layer of the model itself. `ending` is "weight" or "bias".
std::string of(int layer, std::string_view part, std::string_view ending = "weight");
/// Of a weight that is stored in 4 bits.
inline std::string scales_of(const std::string& weight) { return weight + ".absmax"; }
}  // namespace tensor_names

class TensorTable {
 public:
  void add(TensorSpec tensor);
  void add_norm(int layer, const NormSpec& norm, int64_t width);
  /// Layers are added in order. Adapters name them `adapter_prefix` and their number.
  void add_layer(int layer, const LayerSpec& spec, int64_t hidden, std::string_view adapter_prefix);
  /// For the weights of all projections.
  void set_format(Quantization format);
  /// For those of the routed experts.
  void set_experts_format(Quantization format);

  std::span<const TensorSpec> all() const { return tensors_; }
  std::span<const TensorSpec> of_layer(int layer) const;
  const TensorSpec* find(const std::string& name) const;
  const TensorSpec& at(const std::string& name) const;
  /// In the model's order.
  std::span<const MatmulSpec> matmuls() const { return matmuls_; }
  /// The names that lora.targets may have, in the model's order.
  std::vector<std::string> targets() const;
  bool has_format(Quantization format) const;
  bool has_experts() const;

 private:
  void add_block(int layer, const AttentionSpec& block, int64_t hidden, std::string_view adapter_prefix);
  void add_block(int layer, const MlpSpec& block, int64_t hidden, std::string_view adapter_prefix);
  void add_block(int layer, const DeltaRuleSpec& block, int64_t hidden, std::string_view adapter_prefix);
  void add_block(int layer, const ExpertsSpec& block, int64_t hidden, std::string_view adapter_prefix);
  /// Adds nothing for an empty name.
  void add_plain(int layer, const std::string& name, int64_t rows, int64_t columns);
  void add_norms(int layer, const BranchNorms& norms, int64_t hidden);
  void add_linear(int layer, const LinearSpec& linear, std::string_view adapter_prefix);

  std::vector<TensorSpec> tensors_;
  std::map<std::string, size_t> places_;
  std::vector<std::pair<size_t, size_t>> layer_spans_;  ///< the first tensor, and how many
  std::vector<MatmulSpec> matmuls_;
};

}  // namespace pptrain
